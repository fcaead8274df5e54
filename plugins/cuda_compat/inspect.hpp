#pragma once

#include "launcher/sdk/hooks.hpp"

namespace gpulaunch::cuda_compat {

// Every static check of one node. For probes alone.
FactsReply inspect_stack(const InspectRequest& request);
// The packages, on which nothing else depends. A quick launch checks them beside its collective.

FactsReply audit_stack(const AuditRequest& request);

}  // namespace gpulaunch::cuda_compat
