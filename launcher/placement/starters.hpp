// Starts a job's nodes on other machines, passes signals on to them, and returns the job's exit status.
#pragma once

#include "launcher/placement/place.hpp"
#include "launcher/process/stop_signals.hpp"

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
};

int start_with_srun(const StartOrder& order);
// In a step that start_with_srun began: gives back the variables that it hid from srun, and returns the number of GPUs
// that the allocation has on this node.
std::optional<int> take_over_from_srun(Environment& env);
// The address of a node whose name in Slurm need be no host's. Throws LaunchError when it is sure to be needed in vain.
std::string locate_slurm_node(const std::string& node, const Environment& env);

int start_over_ssh(const StartOrder& order);

}  // namespace gpulaunch
