#pragma once

#include <fcntl.h>

#include "launcher/base/environment.hpp"
#include "launcher/base/fd.hpp"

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

}  // namespace gpulaunch
