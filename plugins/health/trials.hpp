// The health plugin's two kinds of test, as tasks for groups of nodes and as a reading of their results. No I/O.
#pragma once

#include <string>
#include <vector>

#include "launcher/sdk/hooks.hpp"
#include "plugins/health/blame.hpp"

namespace gpulaunch::health {

// The health plugin's facts about a node.
struct HealthFacts {
  Strings gpus;  // the UUIDs of those that the workers use
  Strings models;
  std::string nccl;
  std::string nccl_host;  // ranks with the same one may not share a GPU
  bool needs_cuda = false;
  std::string why_no_collective;
  double inspected_at = 0;    // in seconds since that node started
  int untested_gpus = 0;      // visible to the workers, and not among `gpus`
  std::string nvlink_domain;  // equal on hosts that NVLink joins; empty on any other
  Strings suspect_gpus;       // those that looked slowed or narrow while idle
};
GPULAUNCH_JSON(HealthFacts, gpus, models, nccl, nccl_host, needs_cuda, why_no_collective, inspected_at, untested_gpus,
               nvlink_domain, suspect_gpus)

// For a node where the plugin broke, says that it has no GPU to test.
const HealthFacts& facts_of(const NodeInfo& node);

using Group = std::vector<int>;
using Groups = std::vector<Group>;

Groups whole_job(const DecideRequest& request);
// As the network plugin found, in two rounds.
bool no_network_works(const DecideRequest& request);
// The nodes of each host, in rank order. A job on one host has a group for each node, as there is nothing else to tell
// apart.
Groups hosts_of(const std::vector<NodeInfo>& nodes);

// What one group's test showed.
struct Trial {
  Findings findings;    // whose place is known: a GPU's own fault, or a check that was skipped
  Findings suspicions;  // failures that may be another node's doing
  bool timeouts_only = true;
  bool skipped = false;
  double bits_per_second = 0;
  std::vector<double> neighbour_rates;  // of the whole job: from each host to the next
  std::string summary;                  // when all went well
  Json details;

  [[nodiscard]] PairOutcome outcome() const;
};

enum class Scope { whole_job, part };

// NCCL, with each GPU's own checks in the whole job's round.
Findings obstacles_to_collective(const std::vector<NodeInfo>& nodes);
PluginRound collective_round(const DecideRequest& request, const Groups& groups, Scope scope);
// The GPUs' own checks, where there is no collective. Nothing without a GPU.
std::optional<PluginRound> local_round(const DecideRequest& request);
Trial read_collective(const DecideRequest& request, const TaskGroup& group, double timeout);

// TCP.
PluginRound exchange_round(const DecideRequest& request, const Groups& groups, Scope scope);
Trial read_exchange(const DecideRequest& request, const TaskGroup& group);

// For an opt-in floor: adds an error when the figure is under it.
void hold_to_floor(const DecideRequest& request, const char* setting, double figure, const std::string& what,
                   const std::string& host, Findings& findings);

}  // namespace gpulaunch::health
