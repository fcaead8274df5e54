// Samples GPUs while something else gives them work. For probes alone.
#pragma once

#include "launcher/sdk/probe.hpp"
#include "plugins/health/passive.hpp"

namespace gpulaunch::health {

// NVML is loaded in a forked copy, so the probe can still fork its ranks. With no GPU, it costs nothing.
class LoadWatch {
 public:
  explicit LoadWatch(const std::vector<Gpu>& gpus);

  // `worked` has the UUIDs of those that did get work. Nothing when NVML does not answer in time.
  Findings finish(const Strings& worked);

 private:
  std::optional<Subprobe> sampler_;
};

// For GPUs whose work has just ended. This one loads NVML in the probe itself.
Findings check_clocks_after_work(const std::vector<Gpu>& gpus);

}  // namespace gpulaunch::health
