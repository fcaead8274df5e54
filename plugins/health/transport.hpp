// Holds what NCCL says that it used against the network plugin's plan. No I/O.
#pragma once

#include "launcher/sdk/hooks.hpp"
#include "plugins/libs/nccl_log.hpp"

namespace gpulaunch::health {

struct NodeChoices {
  std::string host;
  NcclChoices choices;
};

bool uses_gpudirect(const NcclChoices& choices);
Findings confirm_transport(const DecideRequest& request, const std::vector<NodeChoices>& nodes);

}  // namespace gpulaunch::health
