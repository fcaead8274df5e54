#include "launcher/diagnosis/stacks.hpp"

#include <csignal>

#include "launcher/base/files.hpp"
#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t most_frames = 16;
constexpr std::size_t longest_source = 200;
constexpr std::string_view crash_heading = "Fatal Python error: ";
constexpr std::string_view stack_heading = "(most recent call first)";

// The last thread whose heading starts so.
Frames frames_of_thread(std::string_view dump, std::string_view heading) {
  Frames frames;
  bool is_wanted = false;
  for (const auto& line : split(dump, '\n')) {
    if (contains(line, stack_heading)) {
      is_wanted = line.starts_with(heading);
      if (is_wanted) frames.clear();
    } else if (auto frame = is_wanted ? parse_frame(line) : std::nullopt) {
      frames.push_back(std::move(*frame));
    }
  }
  const auto is_ours = [](const Frame& frame) { return frame.file.ends_with(" preload_worker>"); };
  frames.erase(std::ranges::find_if(frames, is_ours), frames.end());
  std::erase_if(frames, [](const Frame& frame) { return frame.function == "dump_stacks_for_gpulaunch"; });
  return reversed(frames);
}

}  // namespace

bool Frame::is_library() const {
  return contains(file, "/lib/python") || contains(file, "/lib64/python") || contains(file, "-packages/") ||
         file.starts_with("<frozen") || file == "<shim>";
}

bool Frame::is_distributed() const {
  return file.ends_with("torch/distributed/distributed_c10d.py") || file.ends_with("torch/distributed/rendezvous.py") ||
         (file.ends_with("torch/distributed/utils.py") && function.starts_with("_")) ||
         (file.ends_with("torch/nn/parallel/distributed.py") && function == "_distributed_broadcast_coalesced");
}

// File "train.py", line 3 in main; a traceback has a comma after the number.
std::optional<Frame> parse_frame(std::string_view line) {
  constexpr std::string_view opening = "  File \"";
  const auto quote = line.rfind("\", line ");
  if (!line.starts_with(opening) || quote == std::string_view::npos || quote < opening.size()) return std::nullopt;
  const auto words = split_list(replace_all(line.substr(quote + 2), ",", " "), ' ');
  if (words.size() < 4) return std::nullopt;
  return Frame{std::string(line.substr(opening.size(), quote - opening.size())),
               static_cast<int>(parse_integer(words[1]).value_or(0)), words[3]};
}

// It is the last thread listed.
Frames main_thread_frames(std::string_view dump) { return frames_of_thread(dump, ""); }

Frames crashed_frames(std::string_view dump) {
  const auto start = dump.rfind(crash_heading);
  if (start == std::string_view::npos) return {};
  auto frames = frames_of_thread(dump.substr(start), "Current thread");
  return frames.empty() ? main_thread_frames(dump.substr(start)) : frames;
}

int masked_signal(std::string_view dump) {
  // The second crash gets a heading, and no stack.
  const auto start = dump.rfind(crash_heading, dump.rfind(stack_heading));
  if (start == dump.rfind(crash_heading) || start == std::string_view::npos) return 0;
  for (const auto& [name, signal] :
       {std::pair("Aborted", SIGABRT), {"Bus error", SIGBUS}, {"Floating", SIGFPE}, {"Illegal", SIGILL}}) {
    if (dump.substr(start + crash_heading.size()).starts_with(name)) return signal;
  }
  return 0;
}

const Frame* users_frame(const Frames& frames) {
  const auto own = std::ranges::find_if_not(frames.rbegin(), frames.rend(), &Frame::is_library);
  if (own != frames.rend()) return &*own;
  return frames.empty() ? nullptr : &frames.back();
}

std::string distributed_call(const Frames& frames) {
  if (frames.empty() || !frames.back().is_distributed()) return "";
  return std::ranges::find_if(frames, &Frame::is_distributed)->function;
}

std::string describe_place(const Frames& frames, std::string_view source) {
  const auto* frame = users_frame(frames);
  if (frame == nullptr) return "";
  const auto code = trim(source).substr(0, longest_source);
  return text("{}:{}{}", fs::path(frame->file).filename().string(), frame->line,
              code.empty() ? " in " + frame->function : text(" `{}`", code));
}

std::string describe_stack(const Frames& frames, std::string_view source) {
  const auto* own = users_frame(frames);
  Strings lines;
  for (std::size_t place = 0; place < frames.size(); ++place) {
    const auto& frame = frames[place];
    if (&frame != own && place + most_frames < frames.size()) continue;
    lines.push_back(text("  File \"{}\", line {} in {}", frame.file, frame.line, frame.function));
    if (&frame == own && !trim(source).empty()) lines.push_back(text("    {}", trim(source).substr(0, longest_source)));
  }
  return join(lines, "\n");
}

}  // namespace gpulaunch
