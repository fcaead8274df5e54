// Gets a node's NCCL to use the GIDs that were chosen, in the way that its release allows. No I/O.
#pragma once

#include "launcher/sdk/hooks.hpp"
#include "plugins/network/transport.hpp"

namespace gpulaunch::network {

// Adds changes and findings to the reply. With an old NCCL, it may have to leave ports out.
void steer_gids(const Inventory& inventory, const Fabric& fabric, HostPorts& ports, ChangesReply& reply);

}  // namespace gpulaunch::network
