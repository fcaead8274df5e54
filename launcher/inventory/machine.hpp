// Who made this machine, and what it lets this process use.
#pragma once

#include "launcher/inventory/tree.hpp"
#include "launcher/model/inventory.hpp"

namespace gpulaunch {

// Without its PCI ids, which read_pci_bus() adds.
Machine read_machine(const Tree& tree);
Limits read_limits();
// RDMA pins memory, and the soft limit is often tiny under a generous hard one. Children inherit the result.
void raise_memlock_limit();

}  // namespace gpulaunch
