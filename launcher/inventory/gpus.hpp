#pragma once

#include "launcher/base/environment.hpp"
#include "launcher/base/time.hpp"
#include "launcher/inventory/inventory.hpp"

namespace gpulaunch {

struct GpuDiscovery {
  CudaDriver driver;
  std::vector<Gpu> gpus;
};
GPULAUNCH_JSON(GpuDiscovery, driver, gpus)

// For probes alone. CUDA says which GPUs are visible, so CUDA_VISIBLE_DEVICES means exactly what it will to the
// workers.
// When the NVLink fabric is still coming up, waits that long for it.
GpuDiscovery discover_gpus(const Environment& env, Duration fabric_patience = {});
// In a new process under that environment, since one process can try only one libcuda, once.
GpuDiscovery discover_gpus_afresh(const Environment& env, Instant deadline);

}  // namespace gpulaunch
