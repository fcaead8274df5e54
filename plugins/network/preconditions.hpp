// Limits and host settings that break or slow NCCL later, when it is too late to say why. No I/O.
#pragma once

#include "launcher/sdk/hooks.hpp"
#include "plugins/network/transport.hpp"

namespace gpulaunch::network {

Findings check_preconditions(const Request& request, const TransportPlan& plan, const HostPorts& ports);

}  // namespace gpulaunch::network
