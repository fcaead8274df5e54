// For plugins: reading a machine, or a snapshot of one.
#pragma once

#include "launcher/inventory/cpus.hpp"
#include "launcher/inventory/devices.hpp"
#include "launcher/inventory/gpus.hpp"
#include "launcher/inventory/pci.hpp"
#include "launcher/inventory/python.hpp"
#include "launcher/inventory/rdma_ports.hpp"
#include "launcher/inventory/system.hpp"
#include "launcher/inventory/tree.hpp"
