#pragma once

#include "launcher/sdk/hooks.hpp"

namespace gpulaunch::health {

// For probes alone. Names the ports in use whose error counters have grown since discovery. Old totals mean nothing.
Findings check_port_counters(const Request& request);

}  // namespace gpulaunch::health
