// The health plugin's two checks, as tasks for groups of nodes and as a reading of their results. No I/O.
#pragma once

#include <string>
#include <vector>

#include "launcher/plugin/protocol.hpp"

namespace gpulaunch::health {

// The health plugin's facts about a node.
struct HealthFacts {
  Strings gpus;  // the UUIDs of those that get a worker
  std::string nccl;
  std::string nccl_host;  // ranks with the same one may not share a GPU
  bool needs_cuda = false;
  std::string why_no_collective;
};
GPULAUNCH_JSON(HealthFacts, gpus, nccl, nccl_host, needs_cuda, why_no_collective)

struct Assessment {
  Findings findings;    // what the round proves, or had to skip
  Findings suspicions;  // what would be proof if a pair test repeated it
  std::string summary;  // when all went well
  Json details;
};

using Groups = std::vector<std::vector<int>>;

HealthFacts facts_of(const NodeInfo& node);

// Why the all-reduce cannot run across this job; nothing when it can.
Findings obstacles_to_collective(const std::vector<NodeInfo>& nodes);
PluginRound collective_round(const Request& request, const Groups& groups);
Assessment assess_collective(const Request& request, const PluginRound& round);

PluginRound exchange_round(const Request& request, const Groups& groups);
Assessment assess_exchange(const Request& request, const PluginRound& round);

// Rounds of disjoint pairs that together cover every link of the ring. A lone node is paired with nobody.
std::vector<Groups> ring_pairs(int nodes);

}  // namespace gpulaunch::health
