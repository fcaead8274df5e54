#pragma once

#include "launcher/sdk/hooks.hpp"

namespace gpulaunch::cuda_compat {

// For probes alone. When the libcuda that would load is proven broken, and one behind it is proven to work, returns the
// changes that give the workers that one.
ChangesReply repair_driver_path(const Request& request);

}  // namespace gpulaunch::cuda_compat
