#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "launcher/base/async.hpp"
#include "launcher/process/reaper.hpp"

namespace gpulaunch {

struct CallOutcome {
  enum class End { exited, timed_out, flooded, stopped };
  End end = End::exited;
  ExitStatus status;
  std::string output;
  std::string errors;   // the last part of stderr
  pid_t stuck_pid = 0;  // outlasted SIGKILL, and was abandoned
};

// Runs a program that reads a request and prints a reply, and that may do anything else instead.
// The call ends when the program does, whoever still holds its pipes, and the rest of its group is killed.
class Call {
 public:
  Call(Loop& loop, Reaper& reaper, Command command, std::size_t output_limit);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  // The program's stdin is closed after the last input.
  void send(const std::string& input, bool last);
  // Offers each line of output as soon as it is there, until the handler refuses one. That one begins the reply.
  void on_line(std::function<bool(const std::string&)> handler);
  // Ends the call early, as the deadline would.
  void stop();
  // A cancelled wait ends the program in the same way.
  Async<CallOutcome> wait(Instant deadline);

 private:
  struct Pipes;
  Async<> run_until(Instant deadline);
  Async<> end();

  Loop& loop_;
  std::shared_ptr<Pipes> pipes_;
  std::optional<Child> child_;
};

// "timed out after 10 s", "exited with status 1: ..."; nothing for a clean exit.
std::optional<std::string> describe_trouble(const CallOutcome& outcome, double timeout_seconds);

}  // namespace gpulaunch
