#pragma once

#include <vector>

#include "launcher/inventory/cpus.hpp"
#include "launcher/model/settings.hpp"

namespace gpulaunch {

// The CPUs of each worker, as torchrun's --numa-binding picks them. Worker i uses visible GPU i, whose NUMA node is
// gpu_nodes[i]. Throws UsageError when a worker would have none.
std::vector<std::vector<int>> bind_workers(NumaBinding mode, int workers, const std::vector<int>& gpu_nodes,
                                           const CpuTopology& topology, const CpuSet& allowed);

}  // namespace gpulaunch
