#pragma once

#include "launcher/sdk/hooks.hpp"

namespace gpulaunch::cuda_compat {

// For probes alone. When the driver is too old for the job, and a compat directory is proven to serve it, returns the
// change that gives the workers that directory.
ChangesReply enable_forward_compatibility(const Request& request, const Environment& env);

// The driver branches in a compat libcuda's own note; nothing when it has none.
std::optional<std::vector<int>> supported_branches(std::string_view note);

}  // namespace gpulaunch::cuda_compat
