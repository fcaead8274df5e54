#pragma once

#include <functional>
#include <optional>

#include "launcher/checks/second_opinion.hpp"
#include "launcher/checks/wiring.hpp"

namespace gpulaunch {

struct LeaderSettings {
  bool one_machine = false;
  bool port_is_promised = false;
  bool store_is_restricted = false;
};

// Takes a formed job through its plugins' rounds to a verdict. It runs on node rank 0, beside
// that node's own tasks. Whatever grows with the job is computed off the loop.
class Leader {
 public:
  using RunRound = std::function<Async<message::Results>(message::OpenRound)>;

  Leader(Loop& loop, Node& node, LeaderSettings settings, message::Lead lead, RunRound run_round);
  Async<message::Verdict> run();
  // Without preparing for any workers.
  Async<message::Verdict> check_only();

 private:
  struct Assignment {
    std::vector<int> nodes;
    std::vector<Order> orders;
  };
  using Reports = std::vector<std::vector<StepReport>>;

  Async<> read_members();
  Async<bool> review(Failure failure);
  Async<> inspect_again();
  Async<> check();
  Async<> run_phase(Phase phase);
  Async<> decide(PluginRunner& plugin, Phase phase);
  Async<> measure(const PluginRunner& plugin, PluginRound& round);
  Async<> take_verdict(const PluginRunner& plugin, Phase phase, DecideReply verdict);
  [[nodiscard]] int expendable_nodes() const;
  void leave_out_failed_hosts();
  void consider_leaving_out(const std::string& plugin, const Strings& hosts);
  Async<> configure();
  Async<> adopt(Setup setup);

  // The second opinion, in leader_opinion.cpp
  [[nodiscard]] bool could_use_nccl() const;
  [[nodiscard]] bool is_in_doubt(const Finding& finding) const { return finding.is_suspicion() && !policy_.strict; }
  [[nodiscard]] bool needs_opinion() const;
  Async<> seek_opinion();
  Async<Opinion> ask_own_stack(OpinionRequest request, Strings without_hosts);
  Async<bool> confirm_exclusion(Strings hosts);
  void close_suspicions();

  Async<> collect_audits();
  Async<> wire();
  Async<> prove_reachable(std::string host, int port);
  Async<Reports> run_round(std::vector<Assignment> groups, double seconds);
  [[nodiscard]] std::vector<Assignment> everyone(const Order& order) const;
  void add(Findings findings);
  [[nodiscard]] bool has_proven_fault() const;
  [[nodiscard]] bool goes_on() const;
  message::Verdict verdict();

  Loop& loop_;
  Node& node_;
  LeaderSettings settings_;
  Mode mode_;
  const CheckSettings& checks_;
  message::Lead lead_;
  RunRound run_round_;
  std::vector<Member> members_;
  std::vector<NodeInfo> nodes_;
  FindingPolicy policy_;

  CheckReport report_;
  std::map<std::string, DecideReply> choices_;  // each plugin's verdict of the choose phase
  Findings remarks_;                            // on the last failure, which never stop the next attempt
  Strings left_out_;
  std::set<std::string> undecided_;  // plugins that broke in decide
  Setup setup_ = Setup::ours;
  SecondOpinion opinion_{{}};
  std::optional<Ruling> ruling_;
  bool a_test_failed_ = false;  // a suspicion was raised under the workers' variables
  message::StorePlace store_ = message::StorePlace::served;
};

// For gpulaunch env: configures the node as its plugins would in a job of several like it, with nothing measured.
Async<CheckReport> configure_alone(Node& node);

// The longest that a leader with these plugins may take between two rounds.
double longest_decision_seconds(Node& node);

}  // namespace gpulaunch
