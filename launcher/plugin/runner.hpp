#pragma once

#include <functional>
#include <optional>

#include "launcher/plugin/plugin.hpp"
#include "launcher/process/call.hpp"

namespace gpulaunch {

struct Answer {
  Outcome outcome = Outcome::ok;
  std::string problem;
  Reply reply;  // when the plugin broke: empty but for the finding that says so
};

// Runs one plugin's hooks, whether it is built in or a program. Nothing that a plugin does gets past here.
class PluginRunner {
 public:
  PluginRunner(Loop& loop, Reaper& reaper, PluginSpec spec, const BuiltinPlugin* builtin, double default_timeout);

  [[nodiscard]] const std::string& name() const { return spec_.name; }
  [[nodiscard]] double timeout() const { return timeout_; }
  // External plugins have no hooks until `describe` has run.
  [[nodiscard]] bool has_hook(Hook hook) const;

  // `on_offer` is set for a measurement with an exchange; deliver() answers it.
  Async<Answer> call(Request& request, std::function<void(const Json&)> on_offer = {});
  void deliver(const Exchanged& exchanged);
  // An audit outlasts the other calls, and has to be named.
  void stop(bool audit_too);
  // The finding for a fault of the plugin itself.
  [[nodiscard]] Finding breakage(const std::string& kind, const std::string& what, const std::string& node) const;

 private:
  Async<Answer> call_program(const Request& request, std::function<void(const Json&)> on_offer);
  void learn_hooks(const Reply& reply);

  Loop& loop_;
  Reaper& reaper_;
  PluginSpec spec_;
  const BuiltinPlugin* builtin_;
  double timeout_;
  std::vector<Hook> hooks_;
  Call* running_ = nullptr;
  Call* auditing_ = nullptr;
};

// How much longer than its timeout a built-in plugin's probe may take. It watches the time itself, to say what hung.
inline constexpr double probe_margin_seconds = 5;

}  // namespace gpulaunch
