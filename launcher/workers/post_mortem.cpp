#include "launcher/workers/post_mortem.hpp"

#include <csignal>

#include "launcher/base/ranges.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {
namespace {

constexpr std::string_view traceback_header = "Traceback (most recent call last):";
constexpr std::size_t plain_lines = 12;
constexpr std::size_t traceback_lines = 40;
// With more output than this after it, a traceback was handled and the worker went on.
constexpr std::size_t lines_after_fatal_traceback = 20;
constexpr std::size_t lines_after_pending_traceback = 3;
constexpr std::size_t max_line = 500;

constexpr auto communication_phrases = std::to_array<std::string_view>({
    "connection reset",
    "connectionreseterror",
    "connection closed by",
    "broken pipe",
    "gloo/transport",
    "distnetworkerror",
    "diststoreerror",
    "failed to recv",
    "socket closed",
    "ncclremoteerror",
    "remote process exited",
    "watchdog caught collective",
    "collective operation timeout",
    "nccl communicator was aborted",
    "coordination service",
    "distributed service detected fatal errors",
});

bool is_about_communication(std::string_view words) {
  const auto folded = lower(words);
  return std::ranges::any_of(communication_phrases, [&](auto phrase) { return contains(folded, phrase); });
}

// Python colours its tracebacks on a terminal.
std::string without_colours(std::string line) {
  for (auto start = line.find("\x1b["); start != std::string::npos; start = line.find("\x1b[", start)) {
    const auto end = line.find_first_not_of("0123456789;?", start + 2);
    line.erase(start, end == std::string::npos ? end : end + 1 - start);
  }
  return line;
}

// Without blank lines, C++ stack frames, overdrawn progress bars and the "[rank3]: " that torch puts before tracebacks.
Strings readable_lines(std::string_view output) {
  Strings lines;
  for (auto line : split(output, '\n')) {
    line.erase(line.find_last_not_of("\r ") + 1);
    line = without_colours(line.substr(line.rfind('\r') + 1));
    if (const auto end = line.find("]:"); line.starts_with("[rank") && end < 16)
      line.erase(0, end + (line[end + 2] == ' ' ? 3 : 2));
    if (!trim(line).empty() && !line.starts_with("frame #")) lines.push_back(line.substr(0, max_line));
  }
  return lines;
}

struct Traceback {
  std::size_t first = 0;
  std::size_t exception = 0;  // the line that names it
};

std::vector<Traceback> find_tracebacks(const Strings& lines) {
  std::vector<Traceback> found;
  for (std::size_t first = 0; first < lines.size(); ++first) {
    if (!lines[first].ends_with(traceback_header)) continue;
    auto exception = first + 1;
    while (exception < lines.size() && lines[exception].starts_with(' ')) ++exception;
    if (exception < lines.size()) found.push_back({first, exception});
  }
  return found;
}

// The last traceback, and those that Python printed as leading to it.
std::vector<Traceback> final_chain(const Strings& lines, std::size_t most_lines_after) {
  auto chain = find_tracebacks(lines);
  if (chain.empty() || lines.size() - chain.back().exception - 1 > most_lines_after) return {};
  auto first = std::prev(chain.end());
  while (first != chain.begin() && contains(lines[first->first - 1], "he above exception")) --first;
  return {first, chain.end()};
}

std::string excerpt(const Strings& lines, std::size_t from, std::size_t most) {
  from = std::max(from, lines.size() - std::min(lines.size(), most));
  return join({lines.begin() + static_cast<std::ptrdiff_t>(from), lines.end()}, "\n");
}

Failure read_last_output(const Strings& lines, const std::vector<Traceback>& chain) {
  Failure failure{.output = chain.empty() ? excerpt(lines, 0, plain_lines)
                                          : excerpt(lines, chain.front().first, traceback_lines)};
  if (!chain.empty()) failure.exception = lines[chain.back().exception];
  // The first exception of a chain is the cause: frameworks wrap a lost connection, and clean-up code loses one.
  if (is_about_communication(chain.empty() ? failure.output : lines[chain.front().exception])) {
    failure.kind = FailureKind::communication;
  }
  return failure;
}

// The traceback in a worker's error.json, or its plain message. Nothing when the file is missing or malformed.
std::string recorded_error(const std::string& error_json) {
  try {
    const auto message = parse_json(error_json).at("message");
    if (message.is_string()) return message.get<std::string>();
    return message.value("/extraInfo/py_callstack"_json_pointer, message.value("message", ""));
  } catch (const std::exception&) {
    return "";
  }
}

bool is_own_crash(int signal) {
  return has(std::array{SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP, SIGSYS}, signal);
}

}  // namespace

Failure explain_exit(const ExitEvidence& evidence) {
  const auto recorded = readable_lines(recorded_error(evidence.error_json));
  const auto lines = recorded.empty() ? readable_lines(evidence.errors) : recorded;
  auto failure = read_last_output(lines, final_chain(lines, lines_after_fatal_traceback));
  if (failure.exception.empty() && !recorded.empty()) failure.exception = recorded.back();
  failure.status = evidence.status.as_shell_status();
  failure.signal = evidence.status.signal;
  failure.detail = evidence.status.describe();

  // A wrapper script passes its child's SIGKILL on as 137.
  const bool sigkill = failure.status == ExitStatus{.signal = SIGKILL}.as_shell_status();
  if (failure.signal == SIGPIPE) {
    failure.kind = FailureKind::communication;
  } else if (sigkill || (failure.signal != 0 && !is_own_crash(failure.signal))) {
    failure.kind = FailureKind::killed;
    if (sigkill && evidence.out_of_memory) {
      failure.detail += ", most likely because the machine or the container ran out of memory";
    } else if (failure.signal != 0) {
      failure.detail += ", which gpulaunch did not send";
    }
  }
  return failure;
}

std::optional<Failure> explain_stopped(const ExitEvidence& evidence) {
  const auto lines = readable_lines(evidence.errors);
  const auto chain = final_chain(lines, lines_after_pending_traceback);
  auto failure = read_last_output(lines, chain);
  if (chain.empty() || failure.kind == FailureKind::communication) return std::nullopt;
  failure.kind = FailureKind::unfinished_error;
  failure.status = std::max(evidence.status.code, 1);
  failure.detail = "raised an exception, and had not yet exited when the job was stopped";
  return failure;
}

}  // namespace gpulaunch
