// Which of the hosts' interfaces might form one network.
#pragma once

#include <string>
#include <vector>

#include "plugins/network/facts.hpp"

namespace gpulaunch::network {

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
