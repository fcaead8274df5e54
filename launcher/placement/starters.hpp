// Starts a job's nodes on other machines, passes signals on to them, and returns the job's exit status.
#pragma once

#include "launcher/placement/place.hpp"
#include "launcher/process/stop_signals.hpp"
#include "launcher/server/starters_server.hpp"

namespace gpulaunch {

struct StartOrder {
  const Placement& placement;
  const Strings& words;  // our own arguments, which each node gets too
  Environment env;       // with the job's token
  StopSignals signals;
  double join_seconds = 0;
  bool any_failure_counts = false;  // one node's success does not speak for the job
  bool hands_over = false;          // --exec
  bool output_is_the_result = false;
  Instant launched;
};

// On one of the job's usual ports. Null where that is left to the first node.
std::unique_ptr<StartersServer> host_server(const StartOrder& order);

int start_with_srun(const StartOrder& order);
struct StepTakeover {
  int gpus = 0;  // that the allocation has on this node
  StarterNote starter;
};
// In a step that start_with_srun began: gives back the variables that it hid from srun.
std::optional<StepTakeover> take_over_from_srun(Environment& env);
// The address of a node whose name in Slurm need be no host's. Throws LaunchError when it is sure to be needed in vain.
std::string locate_slurm_node(const std::string& node, const Environment& env);

int start_over_ssh(const StartOrder& order);

}  // namespace gpulaunch
