#pragma once

#include "launcher/plugin/plugin.hpp"
#include "plugins/network/transport.hpp"

namespace gpulaunch::network {

struct NetworkPlan {
  bool loopback = false;
  bool v6 = false;
  std::string why;  // these interfaces
  std::string link_layer;
  TransportPlan transport;
};
GPULAUNCH_JSON(NetworkPlan, loopback, v6, why, link_layer, transport)

struct NodePlan {
  Strings interfaces;
  HostPorts ports;
};
GPULAUNCH_JSON(NodePlan, interfaces, ports)

// Null where the plugin broke in inspect.
inline const NetworkFacts* facts_of(const NodeInfo& node) { return node.facts.read<NetworkFacts>("network"); }

Reply inspect(const Request& request, const Exchange& exchange);
Reply decide(const Request& request);
Reply configure(const Request& request);

}  // namespace gpulaunch::network
