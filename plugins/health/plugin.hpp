// Finds the bad GPU, node or link: from NVML and the kernel's log, from tests of each GPU, and from an NCCL all-reduce
// across the job, or TCP where that cannot run. Its settings are in configs/default.toml.
#pragma once

#include "launcher/sdk/plugin.hpp"

namespace gpulaunch::health {

BuiltinPlugin plugin();

}  // namespace gpulaunch::health
