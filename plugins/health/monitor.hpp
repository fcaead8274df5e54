// The GPUs' health while the job runs.
#pragma once

#include "launcher/sdk/plugin.hpp"
#include "plugins/health/passive.hpp"

namespace gpulaunch::health {

// For probes alone.
void monitor_gpus(const std::vector<Gpu>& gpus, const Json& settings, const Publish& publish);

}  // namespace gpulaunch::health
