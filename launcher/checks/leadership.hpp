#pragma once

#include "launcher/checks/leader.hpp"
#include "launcher/checks/tasks.hpp"

namespace gpulaunch {

// Runs a Leader whenever the server gives this node that role, and carries its rounds.
class Leadership {
 public:
  Leadership(Loop& loop, Node& node, LeaderSettings settings, SendToServer send);

  void take(message::Lead lead) { running_.start(lead_checks(std::move(lead))); }
  void take(message::Results results);
  Scope& running() { return running_; }

  // For a spare: as a job of one node, with no server.
  Async<message::Verdict> check_alone(message::Join join, Tasks& tasks);

 private:
  Async<> lead_checks(message::Lead lead);
  Async<message::Results> run_round(message::OpenRound round);
  Async<message::Results> run_round_alone(message::OpenRound round, Tasks& tasks);

  Loop& loop_;
  Node& node_;
  LeaderSettings settings_;
  SendToServer send_;
  Scope running_;
  Condition answered_;
  std::optional<message::Results> results_;
};

}  // namespace gpulaunch
