#pragma once

#include <vector>

#include "launcher/base/fd.hpp"
#include "launcher/cli/settings.hpp"
#include "launcher/placement/gpu_share.hpp"
#include "launcher/placement/placement.hpp"
#include "launcher/process/console.hpp"

namespace gpulaunch {

struct AgentSetup {
  const Settings& settings;
  const Placement& placement;
  const std::vector<BuiltinPlugin>& builtins;
  Console& console;
  Environment env;
  LocalNode local;
  Fd keeper;
  Fd listener;
  Fd metrics;
};

// Takes one node through the job, and exits with its status.
[[noreturn]] void run_agent(AgentSetup setup);

}  // namespace gpulaunch
