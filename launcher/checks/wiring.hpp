// How a job's nodes compare, and where its workers will find each other. No I/O.
#pragma once

#include <string>
#include <vector>

#include "launcher/checks/payloads.hpp"
#include "launcher/protocol/messages.hpp"

namespace gpulaunch {

struct Member {
  message::RosterEntry entry;
  NodeReport report;
};

// Differences between nodes that are usually mistakes.
Findings compare_members(const std::vector<Member>& members);
// How the ring of ranks runs through the network, where that is known.
Findings describe_ring(const std::vector<Member>& members, int segment);
// The server's host reaches itself over loopback, so it is given the address that the others dialled.
std::vector<NodeInfo> take_node_infos(std::vector<Member>& members);

struct WiringPlan {
  Wiring wiring;
  message::StorePlace store = message::StorePlace::served;
  std::string why_no_store;
  bool needs_master_port = false;  // from rank 0
  bool needs_jax_port = false;
};

// `port_is_promised`: the user expects MASTER_PORT to be the endpoint's port.
WiringPlan plan_wiring(const std::vector<Member>& members, bool port_is_promised, bool server_is_standalone);

}  // namespace gpulaunch
