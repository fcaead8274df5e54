#pragma once

#include "launcher/base/environment.hpp"
#include "launcher/inventory/inventory.hpp"

namespace gpulaunch {

struct GpuDiscovery {
  CudaDriver driver;
  std::vector<Gpu> gpus;
};
GPULAUNCH_JSON(GpuDiscovery, driver, gpus)

// For probes alone. CUDA says which GPUs are visible, so CUDA_VISIBLE_DEVICES means exactly what it will to the
// workers.
GpuDiscovery discover_gpus(const Environment& env);

}  // namespace gpulaunch
