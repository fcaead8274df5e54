#pragma once

#include "launcher/inventory/tree.hpp"
#include "launcher/model/inventory.hpp"

namespace gpulaunch {

// Every port that sysfs lists, whatever its state, with its GIDs and the interfaces that it stands behind.
std::vector<RdmaPort> read_rdma_ports(const Tree& tree);
// Those that a sound link never adds to.
std::map<std::string, std::int64_t> read_error_counters(const Tree& tree, const RdmaPort& port);

}  // namespace gpulaunch
