// Reads the GPUs' own checks, and compares each GPU with its peers. No I/O.
#pragma once

#include "plugins/health/trials.hpp"
#include "plugins/libs/collective.hpp"

namespace gpulaunch::health {

struct RankReport {
  const NodeInfo* node = nullptr;
  std::string gpu;
  std::string model;
  kernels::RankResult result;

  [[nodiscard]] std::string label() const { return text("rank {} ({})", result.rank, gpu); }
};

Findings judge_gpus(const DecideRequest& request, const std::vector<RankReport>& ranks);
// Empty when no GPU was tested.
std::string summarise_gpus(const std::vector<RankReport>& ranks);
// The first 64.
Json gpu_details(const DecideRequest& request, const std::vector<RankReport>& ranks);

}  // namespace gpulaunch::health
