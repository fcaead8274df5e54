#include "launcher/agent/epilogue.hpp"

#include "launcher/base/log.hpp"
#include "launcher/base/threads.hpp"

namespace gpulaunch {

Async<> Epilogue::report_ending() {
  if (!reports_) co_return;
  reporter_.publish(event::Ended{ending_});
  co_await reporter_.write_files();
}

Async<> Epilogue::run_last_hooks(bool hands_over) {
  const FailureInput failure{ending_.failure, ending_.failure && reports_ && !ending_.told_by_another};
  const auto publish = [this](const Findings& findings) {
    has_late_findings_ = has_late_findings_ || !findings.empty();
    reporter_.publish(event::Found{findings});
  };
  if (failure.failure) publish(co_await node_.diagnose(failure));
  if (!hands_over) publish(co_await node_.clean_up(failure));
}

Async<> Epilogue::complete_report(Duration tidying_time) {
  if (reports_) reporter_.print_result();
  if (reports_ && has_late_findings_) co_await reporter_.write_files();
  if (reporter_.state().attempts == 0) co_return;
  const auto tidy = [logs = setup_.directories.logs] { return tidy_logs(logs); };
  const auto kept = co_await call_blocking(loop_, tidy, Clock::now() + tidying_time);
  // Every node keeps stacks, and a line from each would bury the report on a console that they share.
  const auto& output = setup_.output;
  if (ending_.told_by_another && output.redirects.selects_none() && output.tee.selects_none()) co_return;
  if (kept && !kept->empty()) log::info("the workers' files are in " + kept->string());
}

}  // namespace gpulaunch
