// A probe is this program run again, for work that may hang or crash: vendor libraries and the user's files.
// It reads one line of JSON on stdin and prints one in reply.
#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "launcher/base/environment.hpp"
#include "launcher/base/fd.hpp"
#include "launcher/base/json.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {

inline constexpr std::string_view probe_argument = "--internal-probe";

inline Strings probe_command(const std::string& name) { return {"/proc/self/exe", std::string(probe_argument), name}; }

// Lines of JSON over descriptors, blocking.
class JsonLines {
 public:
  JsonLines(int input, Fd output) : reader_(input), output_(std::move(output)) {}
  explicit JsonLines(Fd socket) : reader_(socket.get()), output_(std::move(socket)) {}
  // A probe's stdin and stdout. Whatever a library prints goes to stderr from then on.
  static JsonLines standard();

  void send(const Json& value);
  // Nothing when the other side has gone, or at the deadline.
  std::optional<Json> receive(Instant deadline = never);
  [[nodiscard]] int descriptor() const { return output_.get(); }

 private:
  LineReader reader_;
  Fd output_;
};

// Collects a child's output in memory, for the line that says why it failed.
class CapturedOutput {
 public:
  CapturedOutput();
  [[nodiscard]] int descriptor() const { return file_.get(); }
  // In the child: makes it stdout and stderr.
  void take_over_streams() const;
  // From the first of these marks that a line has, or else the last line.
  [[nodiscard]] std::string text(const Strings& marks = {}) const;

 private:
  Fd file_;
};

// A program that a probe runs for the lines that it prints. Destroying this kills its whole process group.
class Helper {
 public:
  Helper(const Strings& argv, const Environment& env);
  Helper(const Helper&) = delete;
  Helper& operator=(const Helper&) = delete;
  ~Helper() { end(); }

  // Nothing at the end of its output, or at the deadline.
  std::optional<std::string> next_line(Instant deadline) { return lines_.next(deadline); }
  [[nodiscard]] std::string last_output() const { return errors_.text(); }
  // Kills it if need be, and says how it ended.
  std::string end();

 private:
  CapturedOutput errors_;
  Pipe output_ = make_pipe();
  LineReader lines_{output_.read.get()};
  pid_t pid_ = 0;
};

// A forked copy of a probe, for work that needs a process of its own: each GPU, or each driver library to try.
// The probe must have no threads and no driver loaded yet. Destroying this kills the copy and waits a moment for it.
class Subprobe {
 public:
  explicit Subprobe(const std::function<void(JsonLines&)>& work);
  Subprobe(const Subprobe&) = delete;
  Subprobe& operator=(const Subprobe&) = delete;
  ~Subprobe() { end(); }

  JsonLines& lines() { return *lines_; }
  [[nodiscard]] pid_t pid() const { return pid_; }
  [[nodiscard]] bool is_stopped() const;
  void kill() const;
  // Kills it if need be, and says how it ended.
  std::string end();

 private:
  pid_t pid_ = 0;
  std::unique_ptr<JsonLines> lines_;
};

}  // namespace gpulaunch
