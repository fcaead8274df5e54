#pragma once

#include "launcher/node/discovery.hpp"
#include "launcher/node/plugin_runner.hpp"
#include "launcher/node/setups.hpp"

namespace gpulaunch {

struct Plans {
  Json plan;
  Json node_plan;

  bool operator==(const Plans&) const = default;
};
GPULAUNCH_JSON(Plans, plan, node_plan)

struct Measurement {
  std::string plugin;
  MeasureInput input;
  double timeout = 0;
  Setup setup = Setup::ours;
  std::string label;
  std::string waiting;
};

struct Audit {
  Findings findings;
  Facts::Texts facts;  // those that it replaced
};

// What this node has and what its plugins make of it: discovery, and every hook that runs here.
class Node {
 public:
  Node(Loop& loop, Reaper& reaper, NodeSettings settings, const std::vector<BuiltinPlugin>& builtins,
       const Environment& env, const Placement& placement, LocalNode local, std::string scratch);

  // describe, prepare, discovery and inspect. The audits then run by themselves.
  Async<> survey();
  // The same before a restart, with every plugin whole. One that has prepared the node does not do so again.
  Async<> survey_again();
  Async<Audit> finish_audits();
  Async<Answer<MeasureReply>> measure(Measurement measurement, PluginRunner::OnOffer on_offer);
  void deliver(const Exchanged& exchanged);
  void stop_measuring();
  // Starts again from the prepared environment, so it may be repeated when the membership changes.
  Async<Findings> configure(std::map<std::string, Plans> plans, Setup setup);
  // Gives the workers another set of variables.
  void adopt(Setup setup);
  // Until the workers, which start now, hold it themselves.
  void hold_driver();
  Async<Findings> diagnose(FailureInput failure);
  // Ends the probes and the audits.
  Async<> close();
  Async<Findings> clean_up(FailureInput failure);

  // Called whenever more is known of the workers' Python and environment.
  void on_environment(std::function<void()> callback) { on_environment_ = std::move(callback); }
  void set_address(std::string address) { info_.address = std::move(address); }
  [[nodiscard]] Request request_for(const PluginRunner& plugin) const;

  [[nodiscard]] const NodeSettings& settings() const { return settings_; }
  [[nodiscard]] const NodeInfo& info() const { return info_; }
  [[nodiscard]] const Inventory& inventory() const { return inventory_; }
  [[nodiscard]] const Variables& variables() const { return setups_[setup_]; }
  [[nodiscard]] SetupDifferences differences() const { return setups_.differences(); }
  // Of the last survey.
  [[nodiscard]] const Findings& findings() const { return findings_; }
  [[nodiscard]] const std::optional<EntrypointProblem>& problem() const { return problem_; }
  // For each worker; empty without --numa-binding.
  [[nodiscard]] const std::vector<std::vector<int>>& worker_cpus() const { return worker_cpus_; }
  [[nodiscard]] const NodeSize& size() const { return size_; }
  // Where nodes share a console, this one prints for all until they have ranks.
  [[nodiscard]] bool prints_progress() const { return prints_progress_; }
  [[nodiscard]] bool audits() const { return audits_; }
  [[nodiscard]] const ProfilerTrial& profiler() const { return profiler_; }
  std::list<PluginRunner>& plugins() { return plugins_; }

 private:
  Async<> prepare();
  Async<> discover();
  void guess_size(const Discovered& first);
  void take_share(const Discovered& found);
  void fit_workers();
  Async<> inspect();
  Async<> audit(std::vector<PluginRunner*> plugins);
  void apply(const PluginRunner& plugin, ChangesReply& reply);
  void keep_for_good(Findings findings);
  void show_progress(const std::string& what) const;

  Loop& loop_;
  NodeSettings settings_;
  const Placement& placement_;
  LocalNode local_;
  bool prints_progress_;
  std::string scratch_;
  std::list<PluginRunner> plugins_;
  PluginRunner second_opinion_;
  Discovery discovery_;
  std::function<void()> on_environment_ = [] {};

  // Found once
  std::set<std::string> prepared_by_;
  Setups prepared_;
  NodeSize size_;
  std::optional<EntrypointProblem> problem_;
  std::vector<std::vector<int>> worker_cpus_;
  Findings lasting_findings_;

  // Found in each survey
  NodeInfo info_;
  Inventory inventory_;
  Findings findings_;
  bool audits_ = false;
  Audit audit_;
  Scope auditing_;

  // Given in each check
  std::map<std::string, Plans> plans_;
  Setups setups_;
  Setup setup_ = Setup::ours;
  ProfilerTrial profiler_{.obstacle = "the launch ran no NCCL collective"};
};

}  // namespace gpulaunch
