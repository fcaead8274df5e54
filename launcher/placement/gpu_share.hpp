#pragma once

#include <vector>

#include "launcher/inventory/inventory.hpp"

namespace gpulaunch {

// One of the nodes that a launcher starts on its own machine.
struct LocalNode {
  int index = 0;
  int count = 1;
};

// An equal run of the machine's GPUs; with too few, one that other nodes have too.
inline std::vector<Gpu> gpu_share(const std::vector<Gpu>& gpus, LocalNode node) {
  if (gpus.empty()) return {};
  const auto each = std::ssize(gpus) / node.count;
  if (each == 0) return {gpus[node.index % gpus.size()]};
  return {gpus.begin() + node.index * each, gpus.begin() + (node.index + 1) * each};
}

}  // namespace gpulaunch
