// One node's part in the all-reduce check: a process for each of its GPUs. For probes alone.
#pragma once

#include <vector>

#include "kernels/rank_probe.hpp"
#include "launcher/plugin/plugin.hpp"
#include "plugins/health/nccl_log.hpp"

namespace gpulaunch::health {

struct CollectiveTask {
  std::string nccl;
  int gpus = 1;
  int first_rank = 0;
  int ranks = 1;
  std::size_t bytes = 0;
  int passes = 1;
};
GPULAUNCH_JSON(CollectiveTask, nccl, gpus, first_rank, ranks, bytes, passes)

struct CollectiveResult {
  std::vector<kernels::RankResult> ranks;  // by local GPU
  NcclChoices choices;
};
GPULAUNCH_JSON(CollectiveResult, ranks, choices)

Reply run_collective(const CollectiveTask& task, const Request& request, const Exchange& exchange);

}  // namespace gpulaunch::health
