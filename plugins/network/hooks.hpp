#pragma once

#include "launcher/sdk/plugin.hpp"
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
  Strings passed_over;  // interfaces that NCCL would use too, and that may work
  HostPorts ports;
};
GPULAUNCH_JSON(NodePlan, interfaces, passed_over, ports)

// Null where the plugin broke in inspect.
inline const NetworkFacts* facts_of(const NodeInfo& node) { return node.facts.read<NetworkFacts>("network"); }

FactsReply inspect(const InspectRequest& request);
DecideReply decide(const DecideRequest& request);
ChangesReply configure(const ConfigureRequest& request);
bool needs_monitor(const MonitorRequest& request);
void monitor(const MonitorRequest& request, const Publish& publish);

}  // namespace gpulaunch::network
