// Whether this node's driver will carry the job.
#pragma once

#include <string>

#include "launcher/plugin/protocol.hpp"
#include "plugins/cuda_compat/stack.hpp"

namespace gpulaunch::cuda_compat {

inline constexpr int no_code_error = 209;
inline constexpr int ptx_too_new_error = 222;

struct CudaError {
  std::string cause;  // completes "LIBRARY ..."
  std::string cure;
};
CudaError describe_cuda_error(int error);

// "12.4" for 12040.
std::string cuda_version_text(int code);
// A driver runs programs built with any release of its own CUDA major version, and of earlier ones.
bool is_too_old(int driver_cuda, const std::string& built_for);

// There is a GPU that the user has not hidden from the job, whether or not CUDA starts.
bool job_is_offered_gpus(const Inventory& inventory, const Environment& env);
Findings judge_driver(const Inventory& inventory, const Environment& env, const Stack& stack);

}  // namespace gpulaunch::cuda_compat
