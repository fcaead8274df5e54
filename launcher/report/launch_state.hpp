#pragma once

#include "launcher/model/settings.hpp"
#include "launcher/report/events.hpp"

namespace gpulaunch {

enum class NodePhase { waiting, spare, checking, running, stopping, ended };
GPULAUNCH_JSON_ENUM(NodePhase, "waiting", "spare", "checking", "running", "stopping", "ended")

// All that one node knows of a launch.
struct LaunchState {
  Mode mode = Mode::run;
  std::string host;
  bool runs_python = false;
  bool shares_console = false;  // with the other nodes that one command started
  bool prints = true;           // of those, one does it for all
  bool is_one_machine = false;

  bool speaks_for_job = false;  // one node does, whatever their consoles
  NodePhase phase = NodePhase::waiting;
  int workers = 0;
  Inventory inventory;
  std::map<std::string, Explained> variables;
  std::optional<message::Assigned> place;
  std::vector<PluginSummary> summaries;
  Findings findings;
  bool strict = false;
  std::optional<Finding> overruled;  // the suspicion despite which the job started
  Findings last_checked;             // what the last checks found
  Findings latest_findings;          // since the workers last started
  int attempts = 0;                  // in which this node had workers
  int attempt = -1;                  // the last of those
  std::vector<RankView> ranks;       // at the last overview
  bool was_spare = false;
  std::optional<message::End> ending;  // nothing while the job runs

  // False for an event that says nothing new.
  bool apply(const Event& event);
  // What the checks had found, as a finding on the failure.
  [[nodiscard]] Findings likely_causes() const;
};

}  // namespace gpulaunch
