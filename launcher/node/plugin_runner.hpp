#pragma once

#include "launcher/process/call.hpp"
#include "launcher/sdk/plugin.hpp"

namespace gpulaunch {

template <class Reply>
struct Answer {
  Outcome outcome = Outcome::ok;
  std::string problem;
  Reply reply;  // when the plugin broke: empty but for the findings that say so
};

// Runs one plugin's hooks, whether it is built in or a program. Nothing that a plugin does gets past here.
class PluginRunner {
 public:
  using OnOffer = std::function<void(const Json&)>;

  PluginRunner(Loop& loop, Reaper& reaper, PluginSpec spec, const BuiltinPlugin* builtin,
               const CheckSettings& settings);

  [[nodiscard]] const std::string& name() const { return spec_.name; }
  [[nodiscard]] double timeout() const { return timeout_; }
  // External plugins have none until `describe` has run. One that broke before it had facts has only `cleanup`.
  [[nodiscard]] bool has_hook(Hook hook) const;
  // Whether a call has failed since the last restore. Measurements do not count.
  [[nodiscard]] bool has_broken() const { return has_broken_; }
  // Gives the plugin all its hooks back. The finding says why that cannot be done.
  std::optional<Finding> restore(const std::string& node);

  // `on_offer` is set for a measurement with an exchange; deliver() answers it.
  template <Hook Which, class Reply, class... Inputs>
  Async<Answer<Reply>> call(HookRequest<Which, Reply, Inputs...>& request, OnOffer on_offer = nullptr);
  // For a plugin with that hook. Runs until it is cancelled, or the plugin ends or breaks.
  Async<> monitor(MonitorRequest request, Publish publish);
  void deliver(const Exchanged& exchanged);
  void stop_measuring();

  // The findings for a fault of the plugin itself, and for what that leaves out.
  [[nodiscard]] Finding breakage(Outcome outcome, const std::string& what, const std::string& node) const;
  [[nodiscard]] Finding skipped(const std::string& what, const std::string& node) const;

 private:
  // A call with its types erased. Both functions may throw.
  struct Steps {
    // The request's text; or nothing, when a pure hook has answered already.
    std::function<std::optional<std::string>()> begin;
    std::function<void(const Json&)> take_reply;
  };

  Async<NodeResult> run(Hook hook, const Request& request, Steps steps, OnOffer on_offer);
  [[nodiscard]] Command command_for(const Request& request) const;
  Async<> perform(Hook hook, std::function<void()> step);
  Async<CallOutcome> run_program(Hook hook, const Request& request, std::string input, OnOffer on_offer);
  void finish_findings(Findings& findings, const std::string& node) const;
  Findings record_failure(Hook hook, const NodeResult& failure, const std::string& node);
  void learn_hooks(const DescribeReply& reply);

  Loop& loop_;
  Reaper& reaper_;
  PluginSpec spec_;
  const BuiltinPlugin* builtin_;
  const FindingPolicy& policy_;
  double timeout_;
  std::vector<Hook> hooks_;
  bool has_broken_ = false;
  bool is_left_out_ = false;
  pid_t stuck_pid_ = 0;
  Call* measurement_ = nullptr;
};

// How much longer than its timeout a built-in plugin's probe may take. It watches the time itself, to say what hung.
inline constexpr double probe_margin_seconds = 5;

}  // namespace gpulaunch
