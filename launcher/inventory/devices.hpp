// Reads network interfaces and the NVIDIA module's state from the kernel.
#pragma once

#include "launcher/inventory/tree.hpp"
#include "launcher/model/inventory.hpp"

namespace gpulaunch {

// The running system's interfaces that are up and have an address, described by the tree where it has them.
std::vector<Nic> read_nics(const Tree& tree);
NvidiaHardware read_nvidia_hardware(const Tree& tree);
std::string read_network_id();

bool has_address(const std::vector<Nic>& nics, const std::string& address);

}  // namespace gpulaunch
