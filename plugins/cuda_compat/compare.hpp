#pragma once

#include "launcher/sdk/hooks.hpp"

namespace gpulaunch::cuda_compat {

// Names the nodes whose driver, framework, libraries or extensions differ from the rest. No I/O.
Findings compare_stacks(const std::vector<NodeInfo>& nodes);
Findings compare_extensions(const std::vector<NodeInfo>& nodes);

}  // namespace gpulaunch::cuda_compat
