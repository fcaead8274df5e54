#include "launcher/diagnosis/post_mortem.hpp"

#include <csignal>

#include "launcher/base/ranges.hpp"
#include "launcher/base/text.hpp"
#include "launcher/diagnosis/lost_contact.hpp"

namespace gpulaunch {
namespace {

constexpr std::string_view traceback_header = "Traceback (most recent call last):";
constexpr std::size_t plain_lines = 12;
constexpr std::size_t stdout_lines = 5;
constexpr std::size_t traceback_lines = 40;
// With more output than this after it, a traceback was handled and the worker went on.
constexpr std::size_t lines_after_fatal_traceback = 20;
constexpr std::size_t lines_after_pending_traceback = 3;
constexpr std::size_t max_line = 500;

// Python colours its tracebacks on a terminal.
std::string without_colours(std::string line) {
  for (auto start = line.find("\x1b["); start != std::string::npos; start = line.find("\x1b[", start)) {
    const auto end = line.find_first_not_of("0123456789;?", start + 2);
    line.erase(start, end == std::string::npos ? end : end + 1 - start);
  }
  return line;
}

// C++ stack frames, and what every rank says of its flight recorder once any has timed out.
bool is_noise(std::string_view line) {
  return line.starts_with("frame #") ||
         (line.starts_with("[E") && contains(line, "ProcessGroupNCCL") && contains(line, " dump"));
}

// "... thread: [0,0,0] Assertion `index < size` failed."
bool is_kernels_assertion(std::string_view line) { return contains(line, "] Assertion `"); }

// Without colours, overdrawn progress bars and the "[rank3]: " that torch puts before tracebacks.
std::string plain_line(std::string line) {
  line.erase(line.find_last_not_of('\r') + 1);
  line = without_colours(line.substr(line.rfind('\r', line.find_last_not_of("\r ")) + 1));
  if (const auto end = line.find("]:"); line.starts_with("[rank") && end < 16)
    line.erase(0, end + (line[end + 2] == ' ' ? 3 : 2));
  return line;
}

// The package rich draws a box around a traceback's frames, and wraps its exception after a space.
Strings without_boxes(const Strings& lines) {
  Strings plain;
  bool is_in_box = false;
  bool continues = false;
  for (const auto& line : lines) {
    if (line.starts_with("╭") && contains(line, traceback_header.substr(0, traceback_header.size() - 1))) {
      plain.emplace_back(traceback_header);
      is_in_box = true;
    } else if (is_in_box && line.starts_with("│")) {
      if (!trim(replace_all(line, "│", "")).empty()) plain.push_back(" " + replace_all(line, "│", ""));
    } else if (is_in_box && line.starts_with("╰")) {
      plain.emplace_back();
      is_in_box = false;
      continues = true;
    } else if (continues) {
      plain.back() += line;
      continues = line.ends_with(' ');
    } else {
      plain.push_back(line);
    }
  }
  return plain;
}

Strings readable_lines(std::string_view output) {
  Strings lines;
  for (auto& line : without_boxes(collect(split(output, '\n'), plain_line))) {
    line.erase(line.find_last_not_of("\r ") + 1);
    // Each GPU thread prints its own, and some come after the traceback. The first may have been cut.
    if (!lines.empty() && is_kernels_assertion(lines.back()) && is_kernels_assertion(line)) lines.pop_back();
    if (!trim(line).empty() && !is_noise(line)) lines.push_back(line.substr(0, max_line));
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

Frames frames_in(const Strings& lines, const Traceback& traceback) {
  Frames frames;
  for (auto place = traceback.first; place < traceback.exception; ++place) {
    if (auto frame = parse_frame(lines[place])) frames.push_back(std::move(*frame));
  }
  return frames;
}

// The first exception of a chain is the cause: frameworks wrap a lost connection, and clean-up code loses one.
bool has_lost_contact(const Strings& lines, const std::vector<Traceback>& chain) {
  if (chain.empty()) {
    return std::ranges::any_of(split(excerpt(lines, 0, plain_lines), '\n'), [](const std::string& line) {
      // torch warns of its store at many a healthy exit.
      return !line.starts_with("[W") && is_about_communication(line);
    });
  }
  const auto frames = frames_in(lines, chain.front());
  return is_about_communication(lines[chain.front().exception], !frames.empty() && frames.back().is_distributed());
}

Failure read_last_output(const Strings& lines, const std::vector<Traceback>& chain) {
  Failure failure{.output = chain.empty() ? excerpt(lines, 0, plain_lines)
                                          : excerpt(lines, chain.front().first, traceback_lines)};
  if (!chain.empty()) failure.exception = lines[chain.back().exception];
  if (!has_lost_contact(lines, chain)) return failure;
  failure.kind = FailureKind::communication;
  // The main thread only hears that its communicator was aborted.
  const auto timeout = std::ranges::find_if(lines, is_nccl_timeout);
  if (timeout != lines.end() && !is_nccl_timeout(failure.output))
    failure.output = text("{}\n{}", *timeout, failure.output);
  return failure;
}

// What the exceptions say, without the code that they quote.
Strings error_lines(const Strings& lines, const std::vector<Traceback>& chain) {
  if (chain.empty()) return split(excerpt(lines, 0, plain_lines), '\n');
  Strings said;
  bool is_in_frames = false;
  for (auto place = chain.front().first; place < lines.size(); ++place) {
    is_in_frames = lines[place].ends_with(traceback_header) || (is_in_frames && lines[place].starts_with(' '));
    if (!is_in_frames) said.push_back(lines[place]);
  }
  return said;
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

// A wrapper script passes its child's signal on as 128 and its number.
int fatal_signal(const ExitStatus& status) {
  const int passed_on = status.code - ExitStatus{.signal = 1}.as_shell_status() + 1;
  return passed_on == SIGKILL || is_own_crash(passed_on) ? passed_on : status.signal;
}

bool is_from_outside(int signal) { return signal != 0 && signal != SIGPIPE && !is_own_crash(signal); }

Strings last_words(const ExitEvidence& evidence) {
  auto recorded = readable_lines(recorded_error(evidence.error_json));
  return recorded.empty() ? readable_lines(evidence.errors) : recorded;
}

}  // namespace

Catalogue candidates_for(const ExitEvidence& evidence, const Catalogue& site_errors) {
  const int signal = fatal_signal(evidence.status);
  const auto lines = is_from_outside(signal) ? Strings() : last_words(evidence);
  const auto chain = final_chain(lines, lines_after_fatal_traceback);
  // After a lost connection, the later errors of a chain are the clean-up's.
  const bool is_victim = !chain.empty() && has_lost_contact(lines, chain);
  auto said = error_lines(lines, chain);
  if (is_victim && chain.size() > 1) said.resize(1);
  const Symptoms symptoms{said, chain.empty() ? Frames() : frames_in(lines, chain.back()), signal};
  auto candidates = find_candidates(site_errors, symptoms);
  append(candidates, find_candidates(builtin_errors(), symptoms));
  return candidates;
}

Failure explain_exit(const ExitEvidence& evidence, const Catalogue& candidates) {
  const auto lines = last_words(evidence);
  auto failure = read_last_output(lines, final_chain(lines, lines_after_fatal_traceback));
  if (failure.exception.empty() && !lines.empty() && !trim(recorded_error(evidence.error_json)).empty())
    failure.exception = lines.back();
  failure.status = evidence.status.as_shell_status();
  failure.signal = evidence.status.signal;
  failure.detail = evidence.status.describe();
  failure.diagnosis = confirm(candidates, evidence.facts, readable_lines(evidence.errors));
  if (failure.diagnosis) failure.kind = FailureKind::error;
  if (failure.signal == SIGPIPE) failure.kind = FailureKind::communication;

  const int signal = fatal_signal(evidence.status);
  if (is_from_outside(signal)) {
    failure.kind = FailureKind::killed;
    if (signal == SIGKILL && evidence.facts.contains(Fact::out_of_memory)) {
      failure.detail += ", most likely because the machine or the container ran out of memory";
    } else if (evidence.facts.contains(Fact::signal_passed_on)) {
      failure.detail += ", which gpulaunch passed on";
    } else if (failure.signal != 0) {
      failure.detail += ", which gpulaunch did not send";
    }
  } else if (signal != 0 && failure.exception.empty() && !evidence.crash_stack.empty()) {
    failure.output +=
        text("{}Python's stack, innermost call last:\n{}", failure.output.empty() ? "" : "\n", evidence.crash_stack);
  } else if (signal == 0 && failure.exception.empty() && failure.kind == FailureKind::error) {
    const auto printed = excerpt(readable_lines(evidence.printed), 0, stdout_lines);
    if (!printed.empty())
      failure.output += text("{}The end of its stdout:\n{}", failure.output.empty() ? "" : "\n", printed);
  }
  return failure;
}

std::optional<Failure> explain_stopped(const ExitEvidence& evidence, const Catalogue& candidates) {
  const auto lines = readable_lines(evidence.errors);
  const auto chain = final_chain(lines, lines_after_pending_traceback);
  auto failure = read_last_output(lines, chain);
  if (chain.empty() || failure.kind == FailureKind::communication) return std::nullopt;
  failure.kind = FailureKind::unfinished_error;
  failure.status = std::max(evidence.status.code, 1);
  failure.detail = "raised an exception, and had not yet exited when the job was stopped";
  failure.diagnosis = confirm(candidates, evidence.facts, lines);
  return failure;
}

LastTraceback read_last_traceback(std::string_view errors) {
  const auto lines = readable_lines(errors);
  const auto chain = final_chain(lines, lines_after_fatal_traceback);
  const bool lost_contact = has_lost_contact(lines, chain);
  if (chain.empty()) return {.lost_contact = lost_contact};
  return {frames_in(lines, chain.front()), lost_contact, lost_contact && is_timeout(lines[chain.front().exception])};
}

}  // namespace gpulaunch
