// Works out which libcuda and NCCL the job will load and whether the driver serves the job's CUDA, and repairs a
// library path that hides the real driver. No settings.
#pragma once

#include "launcher/plugin/plugin.hpp"

namespace gpulaunch::cuda_compat {

BuiltinPlugin plugin();

}  // namespace gpulaunch::cuda_compat
