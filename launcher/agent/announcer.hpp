#pragma once

#include <optional>
#include <string>

#include "launcher/agent/node.hpp"
#include "launcher/agent/outputs.hpp"
#include "launcher/report/outcome.hpp"

namespace gpulaunch {

// Tells the user how the launch goes: on the console, and in the files that they asked for.
class Announcer {
 public:
  Announcer(Loop& loop, Outputs& outputs, const Settings& settings, const Node& node, const Environment& env);

  void formed(const message::Assigned& place) { outcome_.place = place; }
  // Both record always, and print when `aloud`.
  void checked(const CheckReport& report, bool aloud);
  void found(const Findings& findings, bool aloud);
  void ended(const message::End& ending);
  // Writes --report, --html and, after a failure, the launcher's own TORCHELASTIC_ERROR_FILE.
  Async<> write_files();

 private:
  const LaunchOutcome& current();

  Loop& loop_;
  Outputs& outputs_;
  const Settings& settings_;
  const Node& node_;
  const Environment& env_;
  LaunchOutcome outcome_;
};

}  // namespace gpulaunch
