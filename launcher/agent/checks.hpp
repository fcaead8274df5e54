#pragma once

#include "launcher/agent/leader.hpp"
#include "launcher/agent/tasks.hpp"

namespace gpulaunch {

// This node's part in the checks: its tasks, the leader's work if that falls to it, and a spare's check of itself.
class Checks {
 public:
  Checks(Loop& loop, Node& node, const Settings& settings, const Placement& placement, const ServerLink& link,
         Tasks::Send send);

  void lead(message::Lead lead) { start(loop_, conduct(std::move(lead))); }
  void take(message::Results results);
  Tasks& tasks() { return tasks_; }
  // The job is forming again, so nothing that is under way is wanted.
  void abandon();

  // As a job of one node, with no server.
  Async<message::Verdict> check_alone(message::Join join);

 private:
  struct Abandoned;

  Async<> conduct(message::Lead lead);
  Async<message::Results> run_round(message::OpenRound round, int generation);
  Async<message::Results> run_round_alone(message::OpenRound round);

  Loop& loop_;
  Node& node_;
  const Settings& settings_;
  const Placement& placement_;
  Tasks::Send send_;
  Tasks tasks_;
  Condition changed_;
  std::optional<message::Results> results_;
  int generation_ = 0;
};

}  // namespace gpulaunch
