// Chooses the network that a job's nodes use, by connecting over each, and tells NCCL, Gloo and UCX.
// Settings: connect_timeout.
#pragma once

#include "launcher/plugin/plugin.hpp"

namespace gpulaunch::network {

BuiltinPlugin plugin();

}  // namespace gpulaunch::network
