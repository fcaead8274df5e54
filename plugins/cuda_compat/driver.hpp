// Whether this node's driver will carry the job.
#pragma once

#include <string>

#include "launcher/plugin/protocol.hpp"
#include "plugins/cuda_compat/stack.hpp"

namespace gpulaunch::cuda_compat {

struct CudaError {
  std::string cause;  // completes "LIBRARY ..."
  std::string cure;
};
CudaError describe_cuda_error(int error);

// There is a GPU that the user has not hidden from the job, whether or not CUDA starts.
bool job_is_offered_gpus(const Inventory& inventory, const Environment& env);
Findings judge_driver(const Inventory& inventory, const Environment& env, const Stack& stack);

}  // namespace gpulaunch::cuda_compat
