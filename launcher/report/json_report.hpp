#pragma once

#include <ctime>

#include "launcher/report/launch_state.hpp"

namespace gpulaunch {

// What --json prints and --report writes: docs/checks.md.
Json json_report(const LaunchState& state);
// A failed launch in the form of torchrun's own error file, which schedulers such as TorchX read.
Json torchelastic_error(const LaunchState& state, std::time_t now);

}  // namespace gpulaunch
