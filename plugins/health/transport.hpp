// Holds what NCCL says that it used against the network plugin's plan. No I/O.
#pragma once

#include "launcher/plugin/protocol.hpp"
#include "plugins/health/nccl_log.hpp"

namespace gpulaunch::health {

struct NodeChoices {
  std::string host;
  NcclChoices choices;
};

bool uses_gpudirect(const NcclChoices& choices);
Findings confirm_transport(const Request& request, const std::vector<NodeChoices>& nodes);

}  // namespace gpulaunch::health
