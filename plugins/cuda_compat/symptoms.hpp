#pragma once

#include "plugins/libs/stack.hpp"

namespace gpulaunch::cuda_compat {

// The likely causes of a known message of the loader, CUDA or cuDNN. No I/O.
std::optional<Finding> explain_symptom(const std::string& output, const Stack& stack);

}  // namespace gpulaunch::cuda_compat
