// After NCCL has failed, tries it without each feature that people commonly have to turn off. No I/O.
#pragma once

#include "plugins/health/trials.hpp"

namespace gpulaunch::health {

bool is_workaround(const PluginRound& round);
// The next round, or else the verdict with a workaround that passed as its cure.
DecideReply try_workarounds(const DecideRequest& request, Rounds rounds, DecideReply verdict);

}  // namespace gpulaunch::health
