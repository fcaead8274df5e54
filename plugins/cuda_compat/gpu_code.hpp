// Whether a library has code that this node's GPUs and driver can run.
#pragma once

#include "plugins/cuda_compat/survey.hpp"
#include "plugins/libs/fatbin.hpp"

namespace gpulaunch::cuda_compat {

// For the first GPU that none of the files serves. Files without GPU code do not count.
std::optional<Finding> check_gpu_code(const std::string& owner, const std::vector<const libraries::ElfFile*>& files,
                                      const std::vector<Gpu>& gpus, int driver_cuda, Severity severity);
// torch's own, as a finding of that severity.
std::optional<Finding> check_torch_code(const Torch& torch, const std::vector<Gpu>& gpus, int driver_cuda,
                                        Severity severity);

}  // namespace gpulaunch::cuda_compat
