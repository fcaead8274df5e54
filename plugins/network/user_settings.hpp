// What the user's interface and device lists would do on this node. No I/O.
#pragma once

#include "plugins/libs/grammars.hpp"
#include "plugins/network/facts.hpp"

namespace gpulaunch::network {

// Returns the faults that would break any job, and adds those that need a second host to `facts.reservations`.
Findings check_user_settings(const GivenVariables& given, const Inventory& inventory, NetworkFacts& facts);
// For an NCCL list with an entry that names one device and, as a prefix, takes others too.
std::optional<Finding> check_prefixes(const GivenVariables& given, const std::string& variable,
                                      const std::vector<Named>& names);

}  // namespace gpulaunch::network
