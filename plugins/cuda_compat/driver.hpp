// Whether this node's driver will carry the job.
#pragma once

#include <string>

#include "launcher/sdk/hooks.hpp"
#include "plugins/libs/stack.hpp"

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

// There is a GPU that is neither hidden from the job nor denied to it, whether or not CUDA starts.
bool job_is_offered_gpus(const Request& request);
Findings judge_driver(const Request& request, const Stack& stack);
// Whether the driver is too old for the stack's framework.
Findings judge_versions(const Inventory& inventory, const Stack& stack, Severity severity);

}  // namespace gpulaunch::cuda_compat
