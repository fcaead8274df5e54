#pragma once

#include "launcher/plugin/protocol.hpp"

namespace gpulaunch::cuda_compat {

// Every static check of one node. For probes alone.
Reply inspect_stack(const Request& request);
// The packages, on which nothing else depends. A quick launch checks them beside its collective.

Reply audit_stack(const Request& request);

}  // namespace gpulaunch::cuda_compat
