#pragma once

#include <ctime>

#include "launcher/report/outcome.hpp"

namespace gpulaunch {

// What --json prints and --report writes: docs/checks.md.
Json json_report(const LaunchOutcome& outcome);
// A failed launch in the form of torchrun's own error file, which schedulers such as TorchX read.
Json torchelastic_error(const LaunchOutcome& outcome, std::time_t now);

}  // namespace gpulaunch
