#pragma once

#include "launcher/agent/caller.hpp"
#include "launcher/agent/node_directories.hpp"
#include "launcher/base/fd.hpp"
#include "launcher/diagnosis/catalogue.hpp"
#include "launcher/model/placement.hpp"
#include "launcher/model/planned_stop.hpp"
#include "launcher/process/console.hpp"
#include "launcher/sdk/plugin.hpp"

namespace gpulaunch {

struct AgentSetup {
  NodeSettings node;
  const RendezvousSettings& rendezvous;
  const OutputSettings& output;
  const ReportSettings& reports;
  const Placement& placement;
  const std::vector<BuiltinPlugin>& builtins;
  Console& console;
  Environment env;
  LocalNode local;
  NodeDirectories directories;
  Fd keeper;
  Fd listener;
  Fd metrics;
  const Catalogue& site_errors;
  const StopPlan& stop;
  Instant launched;
  int most_requeues = 0;
  std::string bad_hosts_file;
  CallerSetup caller;
};

// Takes one node through the job, and exits with its status.
[[noreturn]] void run_agent(AgentSetup setup);

}  // namespace gpulaunch
