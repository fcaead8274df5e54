// Reads the GPUs' own checks, and compares each GPU with its peers. No I/O.
#pragma once

#include "kernels/rank_probe.hpp"
#include "plugins/health/trials.hpp"

namespace gpulaunch::health {

struct RankReport {
  const NodeInfo* node = nullptr;
  std::string gpu;
  std::string model;
  kernels::RankResult result;
  std::string nccl_warning;

  [[nodiscard]] std::string label() const { return text("rank {} ({})", result.rank, gpu); }
};

Findings judge_gpus(const Request& request, const std::vector<RankReport>& ranks);
// Empty when no GPU was tested.
std::string summarise_gpus(const std::vector<RankReport>& ranks);
// The first 64.
Json gpu_details(const Request& request, const std::vector<RankReport>& ranks);

}  // namespace gpulaunch::health
