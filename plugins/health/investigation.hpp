#pragma once

#include "launcher/sdk/hooks.hpp"

namespace gpulaunch::health {

// The next round, or the verdict. The whole job is tested first; what fails or stands out there is tested again on each
// host alone, and then in pairs. No I/O.
DecideReply investigate(const DecideRequest& request);

}  // namespace gpulaunch::health
