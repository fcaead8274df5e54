// GPUs and network devices in the PCI tree, and how far apart they are.
#pragma once

#include "launcher/inventory/tree.hpp"
#include "launcher/model/inventory.hpp"

namespace gpulaunch {

// The PCI function behind an entry of /sys/class; empty for a virtual device.
std::string pci_address_of(const Tree& tree, const fs::path& class_entry);
// Fills in `pci`, `machine.pci_ids` and `nvidia.without_driver`. The RDMA ports must be known.
void read_pci_bus(const Tree& tree, Inventory& inventory);
// The GPUs as the kernel shows them, with what the NVIDIA module says of each. Opens no driver.
std::vector<Gpu> describe_pci_gpus(const Tree& tree, const std::vector<PciDevice>& devices);

// Nearest first, under the names that nvidia-smi gives them.
enum class PciDistance { one_switch, several_switches, host_bridge, numa_node, system };
GPULAUNCH_JSON_ENUM(PciDistance, "PIX", "PXB", "PHB", "NODE", "SYS")

PciDistance pci_distance(const PciDevice& a, const PciDevice& b);
// The bridges that peer traffic between the two enters from below, and that send it to the processor instead.
Strings redirecting_bridges_between(const PciDevice& a, const PciDevice& b);

}  // namespace gpulaunch
