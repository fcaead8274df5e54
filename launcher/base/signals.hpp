#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace gpulaunch {

// "SIGTERM", or "signal 40" for one without a name.
std::string signal_name(int signal);
std::optional<int> signal_number(std::string_view name);

// How a process ended.
struct ExitStatus {
  int code = 0;
  int signal = 0;

  static ExitStatus from_wait(int wait_status);
  [[nodiscard]] bool succeeded() const { return code == 0 && signal == 0; }
  [[nodiscard]] int as_shell_status() const;
  // "exited with status 3", "was killed by SIGSEGV"
  [[nodiscard]] std::string describe() const;
};

}  // namespace gpulaunch
