// One node's part in the GPU check: a process for each of its GPUs. For probes alone.
#pragma once

#include <vector>

#include "kernels/rank_probe.hpp"
#include "launcher/sdk/plugin.hpp"
#include "plugins/libs/nccl_log.hpp"

namespace gpulaunch {

struct CollectiveTask {
  int gpus = 1;
  kernels::RankTask first;  // the others follow it in device and rank
  Timeouts timeouts;
};
GPULAUNCH_JSON(CollectiveTask, gpus, first, timeouts)

struct CollectiveResult {
  std::vector<kernels::RankResult> ranks;  // by local GPU
  NcclChoices choices;
  bool were_ready = true;  // every rank got as far as the collective
  bool failed_with_profiler = false;
};
GPULAUNCH_JSON(CollectiveResult, ranks, choices, were_ready, failed_with_profiler)

MeasureReply run_collective(CollectiveTask task, const Request& request, const Exchange& exchange);

}  // namespace gpulaunch
