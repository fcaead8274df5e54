#pragma once

#include <string>
#include <vector>

#include "launcher/plugin/finding.hpp"
#include "plugins/network/candidates.hpp"

namespace gpulaunch::network {

struct RdmaChoice {
  std::string link_layer;  // empty: the job does without RDMA
  Findings findings;
};

// One link layer for the whole job: NCCL pools InfiniBand and RoCE ports, and fails when it pairs one with the other.
RdmaChoice choose_link_layer(const std::vector<Host>& hosts);
// A node's active, usable ports of that layer, without the slower storage and management ones, as device:port.
Strings choose_ports(const std::vector<RdmaPort>& ports, const std::string& link_layer);

}  // namespace gpulaunch::network
