#include "launcher/report/console_view.hpp"

#include "launcher/base/log.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/base/time.hpp"
#include "launcher/report/text_report.hpp"

namespace gpulaunch {
namespace {

std::string time_of_day() { return local_time(seconds_since_epoch(), "%T"); }

void show(const event::Waiting& waiting, const LaunchState& state) {
  if (state.prints) log::info("waiting: " + waiting.who_is_here);
}

void show(const event::Spare& /*spare*/, const LaunchState& state) {
  log::info(text("{} waits as a spare", state.shares_console ? state.host : "this node"));
}

// The job, what was proved, and the first note with its fix.
Strings describe_healthy_launch(const Findings& findings, const LaunchState& state) {
  Strings lines{describe_job(state, state.runs_python)};
  auto proofs = describe_checks(state);
  std::erase_if(
      proofs, [](const std::string& line) { return !line.starts_with("network: ") && !line.starts_with("health: "); });
  Strings notes;
  for (const auto& line : collect(describe_findings(findings, state), &ReportLine::words)) {
    if (!line.starts_with(' ')) notes.emplace_back();
    notes.back() += line.starts_with(' ') ? text("; {}", trim(line)) : line;
  }
  append(lines, proofs.size() + (notes.empty() ? 0 : 1) > 2 ? Strings{join(proofs, ". ")} : proofs);
  if (!notes.empty())
    lines.push_back(notes.front() + (notes.size() > 1 ? text("; --verbose shows {} more", notes.size() - 1) : ""));
  return lines;
}

void show(const event::Checked& checked, const LaunchState& state) {
  if (!state.prints || state.mode != Mode::run) return;
  const auto& findings = checked.report.findings;
  if (checked.report.checks_repeat || checked.report.earlier_checks_stand) return show_findings(findings, state);
  const auto is_alarm = [](const Finding& finding) { return finding.severity <= Severity::warning; };
  if (!log::is_verbose() && std::ranges::none_of(findings, is_alarm)) {
    for (const auto& line : describe_healthy_launch(findings, state)) log::info(line);
    return;
  }
  log::info(describe_job(state, state.runs_python));
  for (const auto& line : describe_checks(state)) log::info(line);
  for (const auto& line : describe_variables(state)) log::debug(line);
  show_findings(findings, state);
}

void show(const event::Found& found, const LaunchState& state) {
  if (state.mode == Mode::run) show_findings(found.findings, state);
}

void show(const event::Monitored& monitored, const LaunchState& state) {
  if (state.prints) show_findings(monitored.findings, state, false);
}

void show(const event::Started& started, const LaunchState& state) {
  if (state.prints && state.attempts == 1 && started.limits_threads)
    log::debug("OMP_NUM_THREADS is 1, since the workers share this machine; set it yourself to change that");
}

void show(const event::Notice& heard, const LaunchState& state) {
  // Node rank 0 may be the one that fell silent, so the next passes on what it sees for itself.
  const bool stands_in = heard.is_own && state.place && state.place->node_rank == 1;
  if (state.prints || stands_in) (heard.notice.is_warning ? log::warn : log::info)(heard.notice.words);
}

void show(const event::Stopping& stopping, const LaunchState& state) {
  if (state.prints && !stopping.by_own_signal)
    log::info(text("stopping the workers: {} (at {})", stopping.order.reason, time_of_day()));
}

void show(const event::Regrouping& regrouping, const LaunchState& state) {
  const auto& regroup = regrouping.regroup;
  if (!state.prints || regroup.reason.empty()) return;
  for (const auto& line : regroup.after ? describe_failure(*regroup.after) : Strings()) log::error(line);
  log::error(text("{} (at {})", regroup.reason, time_of_day()));
}

void show(const event::Ended& ended, const LaunchState& state) {
  const auto& ending = ended.ending;
  if (state.mode == Mode::run && ending.status == exit_status::check_failed && ending.reason.empty() && !ending.failure)
    log::error("a check failed, so the entrypoint did not run on any node");
  if (state.was_spare && state.attempts == 0 && ending.status == exit_status::success)
    log::error("the job has ended. This node was a spare, and its command never ran");
  if (ending.told_by_another) return;
  if (ending.has_restarted && ending.spent) log::info(describe_time_spent(*ending.spent));
  for (const auto& line : describe_ending(ending)) log::error(line);
  show_findings(state.likely_causes(), state);
}

void show(const event::Requeuing& requeuing, const LaunchState& /*state*/) { log::error(requeuing.words); }

void show(const auto& /*unseen*/, const LaunchState& /*state*/) {}

}  // namespace

void show_on_console(const Event& event, const LaunchState& state) {
  std::visit([&](const auto& content) { show(content, state); }, event);
}

void show_findings(const Findings& findings, const LaunchState& state, bool can_stop_launch) {
  for (const auto& [important, line] : describe_findings(findings, state, can_stop_launch))
    (important ? log::error : log::info)(line);
}

}  // namespace gpulaunch
