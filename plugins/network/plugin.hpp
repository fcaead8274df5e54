// Chooses the interfaces, transport and RDMA ports that a job's nodes use, by sending data over each, and tells NCCL,
// Gloo and UCX. Settings: connect_timeout, ucx_timeout, script_timeout.
#pragma once

#include "launcher/sdk/plugin.hpp"

namespace gpulaunch::network {

BuiltinPlugin plugin();

}  // namespace gpulaunch::network
