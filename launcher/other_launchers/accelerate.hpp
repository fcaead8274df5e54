// Only Accelerate knows what its YAML means, so it is asked.
#pragma once

#include "launcher/base/environment.hpp"
#include "launcher/other_launchers/misuse.hpp"

namespace gpulaunch {

// Under --exec, completes its flags. Otherwise takes its place: the script becomes the entrypoint, with the variables
// that it would have had. Returns warnings. Blocks. Throws UsageError.
Strings adopt_accelerate(const LauncherCommand& command, const OuterJob& job, WorkerSettings& workers,
                         Environment& env);

}  // namespace gpulaunch
