// Proves the job's fabric: an NCCL all-reduce over every worker's GPU with every element checked, or, where that
// cannot run, a checked exchange over the chosen network. Settings: megabytes, connect_timeout.
#pragma once

#include "launcher/plugin/plugin.hpp"

namespace gpulaunch::health {

BuiltinPlugin plugin();

}  // namespace gpulaunch::health
