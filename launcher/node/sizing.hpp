// How many workers a node runs, on which of its machine's GPUs, and what that leaves idle.
#pragma once

#include "launcher/inventory/torch_gpus.hpp"
#include "launcher/model/placement.hpp"
#include "launcher/node/gpu_share.hpp"

namespace gpulaunch {

struct Resources {
  std::vector<SeenGpu> gpus;
  std::vector<Strings> views;  // the ids that each task of this host sees; empty when they were not heard
  int listed_gpus = 0;         // in CUDA_VISIBLE_DEVICES
  int cpus = 1;
  bool is_jax = false;  // whose lone worker uses all of its GPUs
};

struct NodeSize {
  int workers = 1;
  GpuShare share;
  int first_local_rank = 0;
  int local_world_size = 1;
  Findings findings;
};

bool size_depends_on_gpus(const WorkerSettings& settings);
NodeSize size_node(const WorkerSettings& settings, const Placement& placement, LocalNode local,
                   const Resources& resources);

// Throws LaunchError when the settings ask for GPUs that are not there.
void check_workers_fit(const WorkerSettings& settings, int workers, int gpus, const Environment& env);
// For a job that uses NCCL.
Findings judge_worker_count(const NodeSize& size);

}  // namespace gpulaunch
