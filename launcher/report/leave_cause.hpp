// Leaves the cause of a failure for a starter that reads no console: the kubelet, or a Python program.
#pragma once

#include <fcntl.h>

#include "launcher/base/environment.hpp"
#include "launcher/base/fd.hpp"
#include "launcher/model/function_call.hpp"

namespace gpulaunch {

// In a pod, leaves the cause of a failure where `kubectl describe` shows it.
inline void write_termination_log(const Environment& env, const std::string& cause) {
  constexpr std::size_t kubelet_limit = 4096;
  if (!env.contains("KUBERNETES_SERVICE_HOST")) return;
  // The file is a mount, so it is written in place.
  const auto path = lookup(env, "GPULAUNCH_TERMINATION_LOG").value_or("/dev/termination-log");
  const Fd log(::open(path.c_str(), O_WRONLY | O_TRUNC | O_CLOEXEC | O_NONBLOCK));
  if (log) write_all(log.get(), cause.substr(0, kubelet_limit));
}

// The same for a launch that has no report, and whose cause a Python program may wait for.
inline void leave_cause(const Environment& env, const std::string& cause) {
  write_termination_log(env, cause);
  const auto directory = lookup(env, function_call::directory_variable);
  if (!directory) return;
  const Fd file(::open(text("{}/{}", *directory, function_call::error_file).c_str(),
                       O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
  if (file) write_all(file.get(), cause + '\n');
}

}  // namespace gpulaunch
