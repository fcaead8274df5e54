// Which of a node's RDMA ports a job could use, and what keeps it from the others. No I/O.
#pragma once

#include "plugins/libs/grammars.hpp"
#include "plugins/network/facts.hpp"
#include "plugins/network/verbs.hpp"

namespace gpulaunch::network {

// Fills in the rest of a fabric whose `given` and `platform` are known.
void survey_ports(const Inventory& inventory, const VerbsSurvey& verbs, Fabric& fabric, Reservations& reservations);

// NCCL's search as the user's variables steer it.
GidSearch given_gid_search(const GivenVariables& given);
std::optional<int> given_gid_index(const GivenVariables& given);
// NCCL_IB_HCA, where it is set and not empty.
inline bool ports_are_given(const Fabric& fabric) { return !given_value(fabric.given, "NCCL_IB_HCA").empty(); }
// False for a RoCE port whose only GIDs are link-local.
bool has_routable_address(const RdmaPort& port);

}  // namespace gpulaunch::network
