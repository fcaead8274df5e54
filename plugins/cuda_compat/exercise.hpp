// The full check: the job's own Python imports its stack, and computes on the GPU.
#pragma once

#include "launcher/sdk/hooks.hpp"

namespace gpulaunch::cuda_compat {

// For probes alone.
MeasureReply exercise_stack(const Request& request);
// The round that asks for it, and then the verdict. No I/O.
DecideReply decide_exercise(const DecideRequest& request);

}  // namespace gpulaunch::cuda_compat
