#pragma once

#include <list>
#include <set>

#include "launcher/agent/payloads.hpp"
#include "launcher/cli/settings.hpp"
#include "launcher/placement/placement.hpp"
#include "launcher/plugin/runner.hpp"

namespace gpulaunch {

// What this node has and what its plugins make of it: discovery, and every hook that runs here.
class Node {
 public:
  Node(Loop& loop, Reaper& reaper, const Settings& settings, const std::vector<BuiltinPlugin>& builtins,
       Environment env, const Placement& placement, LocalNode local, std::string scratch);

  // prepare, discovery and inspect
  Async<> survey();
  // Called whenever more is known of the workers' Python and environment.
  void on_environment(std::function<void()> callback) { on_environment_ = std::move(callback); }
  void set_address(std::string address) { info_.address = std::move(address); }

  [[nodiscard]] Request request_for(Hook hook, const std::string& plugin) const;
  Async<Answer> call(PluginRunner& plugin, Request& request, std::function<void(const Json&)> on_offer = nullptr);
  // Waits for the audits that survey began. The result is the facts that they replace.
  Async<StepReport> finish_audits();
  Async<StepReport> measure(Order order, GroupPlace place, std::function<void(const Json&)> on_offer);
  void deliver(const Exchanged& exchanged);
  // Starts again from the prepared environment, so it may be repeated when the membership changes.
  Async<Findings> configure(std::map<std::string, Plans> plans);
  Async<Findings> diagnose(Json failure, bool reported_here);
  Async<Findings> clean_up(Json failure);

  // Ends the calls in progress.
  void halt();
  // The same, and starts no more but diagnose and cleanup.
  Async<> cancel();

  [[nodiscard]] const NodeInfo& info() const { return info_; }
  [[nodiscard]] const Inventory& inventory() const { return inventory_; }
  [[nodiscard]] const Variables& variables() const { return variables_; }
  [[nodiscard]] const Findings& findings() const { return findings_; }
  [[nodiscard]] const std::optional<EntrypointProblem>& problem() const { return problem_; }
  // For each worker; empty without --numa-binding.
  [[nodiscard]] const std::vector<std::vector<int>>& worker_cpus() const { return worker_cpus_; }
  // This one among the scheduler's tasks whose workers see the same GPUs, and so count as one node.
  [[nodiscard]] LocalNode neighbours() const { return neighbours_; }
  // Where nodes share a console, this one does the talking until they have ranks.
  [[nodiscard]] bool speaks_first() const { return speaks_first_; }
  [[nodiscard]] bool audits() const { return !auditors_.empty(); }
  std::list<PluginRunner>& plugins() { return plugins_; }

 private:
  Async<> audit();
  Async<Findings> ask_all(Hook hook);
  void show_progress(const std::string& what) const;
  Async<> discover();
  void take_system(const CallOutcome& outcome);
  void take_gpus(const CallOutcome& outcome);
  void share_with_neighbours();
  void size_workers();

  Loop& loop_;
  Reaper& reaper_;
  const Settings& settings_;
  LocalNode local_;
  LocalNode neighbours_;
  bool speaks_first_;
  std::string probed_gpus_;  // CUDA_VISIBLE_DEVICES for the plugins, where the workers see more
  std::string scratch_;
  std::list<PluginRunner> plugins_;

  NodeInfo info_;
  Inventory inventory_;
  Variables prepared_;
  Variables variables_;
  Findings findings_;
  std::optional<EntrypointProblem> problem_;
  std::vector<std::vector<int>> worker_cpus_;
  std::vector<PluginRunner*> auditors_;
  StepReport audit_;
  bool audit_is_over_ = true;
  std::map<std::string, Plans> plans_;
  Json failure_;
  bool reports_failure_ = false;

  std::function<void()> on_environment_ = [] {};
  std::set<Call*> probes_;
  Condition changed_;
  int busy_ = 0;
  bool cancelled_ = false;
};

}  // namespace gpulaunch
