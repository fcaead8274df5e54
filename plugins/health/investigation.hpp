#pragma once

#include "launcher/plugin/protocol.hpp"

namespace gpulaunch::health {

// The next round, or the verdict. The whole job is tested first; what fails or stands out there is tested again on each
// host alone, and then in pairs. No I/O.
Reply investigate(const Request& request);

}  // namespace gpulaunch::health
