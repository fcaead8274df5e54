// The full check: the job's own Python imports its stack, and computes on the GPU.
#pragma once

#include "launcher/plugin/protocol.hpp"

namespace gpulaunch::cuda_compat {

// For probes alone.
Reply exercise_stack(const Request& request);
// The round that asks for it, and then the verdict. No I/O.
Reply decide_exercise(const Request& request);

}  // namespace gpulaunch::cuda_compat
