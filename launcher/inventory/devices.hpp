// Reads network and PCI devices from the kernel. `root` is "/" but in tests.
#pragma once

#include "launcher/base/files.hpp"
#include "launcher/inventory/inventory.hpp"

namespace gpulaunch {

// Interfaces that are up and have an address.
std::vector<Nic> read_nics(const fs::path& root);
std::vector<RdmaPort> read_rdma_ports(const fs::path& root);
NvidiaHardware read_nvidia_hardware(const fs::path& root);
std::string read_network_id();

bool has_address(const std::vector<Nic>& nics, const std::string& address);

}  // namespace gpulaunch
