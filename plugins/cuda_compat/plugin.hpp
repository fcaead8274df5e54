// Checks the driver, the framework, its libraries and its extensions from their files, and repairs a library path that
// hides a working copy. No settings.
#pragma once

#include "launcher/sdk/plugin.hpp"

namespace gpulaunch::cuda_compat {

BuiltinPlugin plugin();

}  // namespace gpulaunch::cuda_compat
