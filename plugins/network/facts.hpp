// What the network plugin learns on each node, for the leader to decide from.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "launcher/sdk/values.hpp"

namespace gpulaunch::network {

// Variables by name, each with where it was set.
using GivenVariables = std::map<std::string, UserSetting>;

// Empty when it is not given.
inline std::string given_value(const GivenVariables& given, const std::string& name) {
  const auto found = given.find(name);
  return found == given.end() ? "" : found->second.value;
}

// "NAME=value, from SOURCE,"
inline std::string cite(const GivenVariables& given, const std::string& name) {
  return text("{}={}, from {},", name, given.at(name).value, given.at(name).source);
}

// A profile as it works out on one node.
struct Platform {
  std::string name;
  std::string title;      // empty for the generic ones
  std::string transport;  // NCCL's name for the vendor's plugin; empty where NCCL's own transports serve
  bool ready = false;     // the node has all that the transport needs
  bool pin = true;
  bool over_verbs = false;
  std::string provider;  // libfabric's
  Strings library_path;
  GivenVariables variables;
  Strings interfaces;  // for bootstrap
  std::string link_layer;
  Strings port_interfaces;  // patterns
  bool pin_gid = false;

  [[nodiscard]] bool applies() const { return transport.empty() || ready; }
};
GPULAUNCH_JSON(Platform, name, title, transport, ready, pin, over_verbs, provider, library_path, variables, interfaces,
               link_layer, port_interfaces, pin_gid)

struct Fabric {
  std::vector<RdmaPort> ports;  // those that the job could use, each with only the GIDs worth trying, best first
  std::map<std::string, std::string> left_out;  // why the other active ports are not among them
  std::string why_none;
  bool nccl_would_try = false;  // left alone, NCCL takes RDMA here, whether or not it works
  Strings picked;               // of the ports that it would take, those that no other outdoes for some GPU
  Strings distant;              // those that every GPU has a nearer one than, at least as fast
  bool turned_off = false;      // by a variable
  bool net_plugin = false;      // NCCL will find an external one
  int nccl_release = 0;
  GivenVariables given;  // the user's and the vendor's, of those that steer RDMA
  Platform platform;
};
GPULAUNCH_JSON(Fabric, ports, left_out, why_none, nccl_would_try, picked, distant, turned_off, net_plugin, nccl_release,
               given, platform)

// Findings that hold only for some jobs.
struct Reservations {
  Findings obstacles;     // to RDMA, on hardware that has it. Errors under --require-rdma
  Findings across_hosts;  // harmless to a job on one machine
  Findings doubts;        // that a real transfer would lay to rest
  Findings remarks;       // too ordinary for a run to print
};
GPULAUNCH_JSON(Reservations, obstacles, across_hosts, doubts, remarks)

struct NetworkFacts {
  std::string network_id;
  std::vector<Nic> nics;
  Strings nccl_interfaces;         // what NCCL would use if we set nothing
  bool user_chose = false;         // by NCCL_SOCKET_IFNAME
  std::string interfaces_setting;  // that variable, cited

  Strings fabric_interfaces;  // of the ports that this node would choose alone
  Fabric fabric;
  Reservations reservations;
  bool has_ucx = false;
};
GPULAUNCH_JSON(NetworkFacts, network_id, nics, nccl_interfaces, user_chose, interfaces_setting, fabric_interfaces,
               fabric, reservations, has_ucx)

// Nodes that the plugin treats as one.
struct Host {
  std::string name;
  int node = 0;  // the one that measures for it
  std::string rendezvous_address;
  NetworkFacts facts;
};

}  // namespace gpulaunch::network
