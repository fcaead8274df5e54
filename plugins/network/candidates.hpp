// Which of the hosts' interfaces might form one network.
#pragma once

#include <string>
#include <vector>

#include "launcher/inventory/inventory.hpp"

namespace gpulaunch::network {

// The network plugin's facts about a node.
struct NetworkFacts {
  std::string network_id;
  std::vector<Nic> nics;
  Strings nccl_interfaces;  // what NCCL would use if we set nothing
  bool user_chose = false;  // by NCCL_SOCKET_IFNAME
  std::vector<RdmaPort> rdma_ports;
};
GPULAUNCH_JSON(NetworkFacts, network_id, nics, nccl_interfaces, user_chose, rdma_ports)

// One network stack, which several nodes may share.
struct Host {
  std::string name;
  int node = 0;  // the one that measures for it
  std::string rendezvous_address;
  NetworkFacts facts;
};

struct Attachment {
  Nic nic;
  InterfaceAddress address;  // the one that NCCL and Gloo would advertise
};

struct Candidate {
  bool v6 = false;
  std::vector<Attachment> attachments;  // one for each host

  // "net1", or "eth1/ens5" where the hosts' names for it differ
  [[nodiscard]] std::string label() const;
  [[nodiscard]] double advertised_bits_per_second() const;
};

// Interfaces form a candidate when they share a subnet or a name, carry the rendezvous, or are NCCL's own choice.
// Routed and /32 networks have no common subnet, and names differ between machines, so no one rule would do.
std::vector<Candidate> find_candidates(const std::vector<Host>& hosts);

// A subnet that most hosts are on, and some are not.
struct PartialNetwork {
  Attachment example;
  Strings missing_on;
};
std::vector<PartialNetwork> find_partial_networks(const std::vector<Host>& hosts);

}  // namespace gpulaunch::network
