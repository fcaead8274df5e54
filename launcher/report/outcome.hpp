#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/agent/payloads.hpp"
#include "launcher/rendezvous/messages.hpp"

namespace gpulaunch {

// All that one node knows of a launch. Every report is made from this.
struct LaunchOutcome {
  std::string host;
  int workers = 0;
  Inventory inventory;
  std::map<std::string, Explained> variables;
  std::optional<message::Assigned> place;
  std::vector<PluginSummary> summaries;
  Findings findings;
  bool strict = false;
  std::optional<message::End> ending;  // nothing while the job runs
};

}  // namespace gpulaunch
