#pragma once

#include "launcher/agent/agent.hpp"
#include "launcher/node/node.hpp"
#include "launcher/report/reporter.hpp"

namespace gpulaunch {

// What a node says and tidies once it has left the job. Each part may be cut short, and the next still follows.
class Epilogue {
 public:
  // Of the nodes that share a console, one reports.
  Epilogue(Loop& loop, const AgentSetup& setup, Node& node, Reporter& reporter, message::End ending, bool reports)
      : loop_(loop), setup_(setup), node_(node), reporter_(reporter), ending_(std::move(ending)), reports_(reports) {}

  Async<> report_ending();
  // A command that takes this process over still needs what the plugins set up.
  Async<> run_last_hooks(bool hands_over);
  Async<> complete_report(Duration tidying_time);

 private:
  Loop& loop_;
  const AgentSetup& setup_;
  Node& node_;
  Reporter& reporter_;
  message::End ending_;
  bool reports_;
  bool has_late_findings_ = false;
};

}  // namespace gpulaunch
