// One node's part in the GPU check: a process for each of its GPUs. For probes alone.
#pragma once

#include <vector>

#include "kernels/rank_probe.hpp"
#include "launcher/plugin/plugin.hpp"
#include "plugins/health/nccl_log.hpp"

namespace gpulaunch::health {

struct CollectiveTask {
  int gpus = 1;
  kernels::RankTask first;  // the others follow it in device and rank
};
GPULAUNCH_JSON(CollectiveTask, gpus, first)

struct CollectiveResult {
  std::vector<kernels::RankResult> ranks;  // by local GPU
  NcclChoices choices;
};
GPULAUNCH_JSON(CollectiveResult, ranks, choices)

Reply run_collective(CollectiveTask task, const Request& request, const Exchange& exchange);

}  // namespace gpulaunch::health
