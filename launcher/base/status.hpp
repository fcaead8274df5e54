#pragma once

#include <stdexcept>
#include <string>

namespace gpulaunch {

namespace exit_status {
inline constexpr int success = 0;
inline constexpr int output_failed = 1;
inline constexpr int usage = 2;
inline constexpr int check_failed = 69;
inline constexpr int internal_error = 70;
inline constexpr int job_broken = 75;
inline constexpr int unfinished = 124;
inline constexpr int not_executable = 126;
inline constexpr int not_found = 127;
constexpr int from_signal(int signal) { return 128 + signal; }
}  // namespace exit_status

// Ends the launch with one line and a documented status.
class LaunchError : public std::runtime_error {
 public:
  LaunchError(int status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] int status() const { return status_; }

 private:
  int status_;
};

class UsageError : public LaunchError {
 public:
  explicit UsageError(const std::string& message) : LaunchError(exit_status::usage, message) {}
};

// Any exception as one. When a system call ran into a limit, the message names the limit.
LaunchError as_launch_error(const std::exception& error);

}  // namespace gpulaunch
