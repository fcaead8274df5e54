// What a node tells the server of its job and of itself.
#pragma once

#include "launcher/node/node.hpp"
#include "launcher/protocol/messages.hpp"

namespace gpulaunch {

struct NodeRole {
  LocalNode local;
  bool hosts_server = false;
  std::string server_address;
  bool wants_overview = false;
  Strings bad_hosts;
};

message::Terms terms_of(const RendezvousSettings& rendezvous, const Placement& placement, const Node& node);
message::Join make_join(const RendezvousSettings& rendezvous, const Placement& placement, Node& node,
                        const NodeRole& role);

}  // namespace gpulaunch
