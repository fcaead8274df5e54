// Where a node's GPUs are in relation to its network devices.
#pragma once

#include "launcher/inventory/pci.hpp"

namespace gpulaunch {

struct PlacedGpu {
  std::string name;
  std::string pci_address;
  std::optional<int> cuda_index;  // nothing for one that the workers do not get
  std::optional<int> numa_node;
  std::map<std::string, PciDistance> distances;  // by RDMA port, or by interface where it has no such port
};
GPULAUNCH_JSON(PlacedGpu, name, pci_address, cuda_index, numa_node, distances)

// The workers' GPUs, and then the others of `on_the_bus`.
std::vector<PlacedGpu> place_gpus(const Inventory& inventory, const std::vector<Gpu>& on_the_bus);
std::string topology_tables(const Inventory& inventory, const std::vector<PlacedGpu>& gpus);

}  // namespace gpulaunch
