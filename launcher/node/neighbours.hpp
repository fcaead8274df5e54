// The tasks that a scheduler starts on one host tell each other which GPUs they see. No variable says that for certain.
#pragma once

#include "launcher/process/probe.hpp"

namespace gpulaunch {

struct NeighboursQuery {
  std::string group;
  int index = 0;
  int count = 1;
  double arrival_seconds = 0;  // for the others to start; their GPUs may take longer
};
GPULAUNCH_JSON(NeighboursQuery, group, index, count, arrival_seconds)

// For probes alone. Reads this task's view from the agent, and returns every task's. When one of them cannot be heard,
// all get nothing.
std::vector<Strings> exchange_views(const NeighboursQuery& query, JsonLines& agent);

}  // namespace gpulaunch
