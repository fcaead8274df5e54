// What a node tells the server of its job and of itself.
#pragma once

#include "launcher/agent/node.hpp"
#include "launcher/rendezvous/messages.hpp"

namespace gpulaunch {

struct NodeRole {
  LocalNode local;
  bool hosts_server = false;
  std::string server_address;
};

message::Terms terms_of(const Settings& settings, const Placement& placement, const std::string& server_host);
message::Join introduce(const Settings& settings, const Placement& placement, Node& node, const NodeRole& role);

}  // namespace gpulaunch
