// Starts a job's nodes on other machines, passes signals on to them, and returns the job's exit status.
#pragma once

#include "launcher/placement/placement.hpp"

namespace gpulaunch {

struct StartOrder {
  const Settings& settings;
  const Placement& placement;
  const Strings& words;  // our own arguments, which each node gets too
  Environment env;       // with the job's token
  std::vector<int> signals;
};

int start_with_srun(const StartOrder& order);
int start_over_ssh(const StartOrder& order);

}  // namespace gpulaunch
