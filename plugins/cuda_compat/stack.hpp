#pragma once

#include <string>

#include "launcher/base/json.hpp"

namespace gpulaunch::cuda_compat {

// The cuda_compat plugin's facts about a node. Later plugins read them.
struct Stack {
  std::string framework;    // "torch 2.11.0+cu130"; empty when no CUDA framework was found
  std::string cuda;         // that the framework was built for
  bool needs_cuda = false;  // the job is known to use this node's GPUs
  std::string libcuda;
  std::string driver;  // the kernel module's version
  std::string driver_cuda;
  std::string nccl;  // the file that the job will load
  std::string why_no_nccl;
};
GPULAUNCH_JSON(Stack, framework, cuda, needs_cuda, libcuda, driver, driver_cuda, nccl, why_no_nccl)

}  // namespace gpulaunch::cuda_compat
