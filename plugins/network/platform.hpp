// Works out this node's platform from its profile. For probes alone: it reads the vendor's files.
#pragma once

#include "launcher/sdk/hooks.hpp"
#include "launcher/sdk/machine.hpp"
#include "plugins/network/facts.hpp"

namespace gpulaunch::network {

// The user's variables for NCCL, Gloo, UCX and libfabric, from the environment and nccl.conf.
GivenVariables users_variables(const Request& request);
// The files that NCCL will try as its external network plugin, in order.
Strings net_plugin_names(const GivenVariables& given);

// Nothing is set in it when no profile matches.
Platform resolve_platform(const Tree& tree, const Request& request, Reservations& reservations);
// The workers' environment once the platform's libraries come first.
Environment with_library_path(Environment env, const Platform& platform);

}  // namespace gpulaunch::network
