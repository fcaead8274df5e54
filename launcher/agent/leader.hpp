#pragma once

#include <functional>
#include <optional>

#include "launcher/agent/judgement.hpp"
#include "launcher/agent/node.hpp"
#include "launcher/placement/placement.hpp"

namespace gpulaunch {

// Takes a formed job through its plugins' rounds to a verdict. It runs on node rank 0, beside
// that node's own tasks.
class Leader {
 public:
  using RunRound = std::function<Async<message::Results>(message::OpenRound)>;

  Leader(Node& node, const Settings& settings, const Placement& placement, message::Lead lead, RunRound run_round);
  Async<message::Verdict> conduct();
  // Without preparing for any workers.
  Async<message::Verdict> check_only();

 private:
  struct Assignment {
    std::vector<int> nodes;
    std::vector<Order> orders;
  };
  using Reports = std::vector<std::vector<StepReport>>;

  Async<bool> review(Failure failure);
  Async<> check();
  Async<> run_phase(Phase phase);
  Async<> deliberate(PluginRunner& plugin, Phase phase);
  Async<> measure(const PluginRunner& plugin, PluginRound& round);
  void take_verdict(const PluginRunner& plugin, Phase phase, Reply verdict);
  [[nodiscard]] int expendable_nodes() const;
  void leave_out_failed_hosts();
  void consider_leaving_out(const std::string& plugin, const Strings& hosts);
  Async<> configure();
  Async<> collect_audits();
  Async<> wire();
  Async<> prove_reachable(std::string host, int port);
  Async<Reports> run_round(std::vector<Assignment> groups, double seconds);
  [[nodiscard]] std::vector<Assignment> everyone(const Order& order) const;
  void add(Findings findings);
  [[nodiscard]] bool has_fatal_finding() const;
  [[nodiscard]] bool goes_on() const;
  message::Verdict verdict();

  Node& node_;
  const Settings& settings_;
  const Placement& placement_;
  message::Lead lead_;
  RunRound run_round_;
  std::vector<Member> members_;
  std::vector<NodeInfo> nodes_;
  FindingPolicy policy_;

  CheckReport report_;
  std::map<std::string, Reply> choices_;  // each plugin's verdict of the choose phase
  Findings remarks_;                      // on the last failure, which never stop the next attempt
  Strings left_out_;
  message::StorePlace store_ = message::StorePlace::served;
};

// For gpulaunch env: configures the node as its plugins would in a job of several like it, with nothing measured.
Async<CheckReport> rehearse(Node& node, const Settings& settings);

// The longest that a leader with these plugins may take between two rounds.
double longest_decision_seconds(Node& node);

}  // namespace gpulaunch
