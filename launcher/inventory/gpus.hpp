#pragma once

#include "launcher/base/environment.hpp"
#include "launcher/base/time.hpp"
#include "launcher/model/inventory.hpp"

namespace gpulaunch {

struct GpuDiscovery {
  CudaDriver driver;
  std::vector<Gpu> gpus;
  double start_seconds = 0;
};
GPULAUNCH_JSON(GpuDiscovery, driver, gpus, start_seconds)

struct GpuQuery {
  double fabric_seconds = 0;
  bool hold_driver = false;  // after the answer, and until stdin ends
};
GPULAUNCH_JSON(GpuQuery, fabric_seconds, hold_driver)

// For probes alone. CUDA says which GPUs are visible, so CUDA_VISIBLE_DEVICES means exactly what it will to the
// workers.
// When the NVLink fabric is still coming up, waits that long for it.
GpuDiscovery discover_gpus(const Environment& env, Duration fabric_timeout = {});
// In a new process under that environment, since one process can try only one libcuda, once.
GpuDiscovery discover_gpus_afresh(const Environment& env, Instant deadline);

}  // namespace gpulaunch
