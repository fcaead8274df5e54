#pragma once

#include <optional>
#include <string>

#include "launcher/agent/node.hpp"
#include "launcher/agent/outputs.hpp"
#include "launcher/agent/worker_command.hpp"
#include "launcher/rendezvous/membership.hpp"
#include "launcher/report/outcome.hpp"
#include "launcher/watch/event_log.hpp"
#include "launcher/watch/monitor.hpp"

namespace gpulaunch {

// Tells the user how the launch goes: on the console, in the files that they asked for, and in metrics.
class Announcer {
 public:
  Announcer(Loop& loop, Outputs& outputs, const Settings& settings, const Node& node, const Environment& env,
            bool shares_console);

  // Of the nodes that one command started, node rank 0 speaks for the job.
  [[nodiscard]] bool speaks() const { return speaks_; }
  [[nodiscard]] const std::optional<message::Assigned>& place() const { return outcome_.place; }

  void waiting(const std::string& attendance) const;
  void formed(const message::Assigned& place);
  void is_spare();
  void checked(const CheckReport& report);
  // Records always, and prints when `aloud`.
  void found(const Findings& findings, bool aloud);
  // True for this node's first attempt.
  bool started(const WorkerContext& context);
  void notice(const message::Notice& notice, bool is_own);
  void stopping(const message::Stop& order, bool by_own_signal);
  void workers_gone() { phase_ = "waiting"; }
  void regrouping(const message::Regroup& regroup);
  void ended(const message::End& ending);

  // Writes --report, --html, --events and, after a failure, the launcher's own TORCHELASTIC_ERROR_FILE.
  Async<> write_files();
  [[nodiscard]] Readout readout(const Membership& membership) const;

 private:
  const LaunchOutcome& current();
  void record(const char* event, Json fields = Json::object());

  Loop& loop_;
  Outputs& outputs_;
  const Settings& settings_;
  const Node& node_;
  const Environment& env_;
  bool shares_console_;
  bool speaks_;
  bool has_started_ = false;
  std::string_view phase_ = "waiting";
  EventLog events_;
  LaunchOutcome outcome_;
};

}  // namespace gpulaunch
