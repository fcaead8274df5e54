#include "launcher/report/launch_state.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/diagnosis/cause.hpp"

namespace gpulaunch {

bool LaunchState::apply(const Event& event) {
  const auto before = phase;
  const auto add = [this](const Findings& more) {
    append(findings, more);
    append(latest_findings, more);
    // A job may restart for weeks.
    if (ending || findings.size() > 10000) findings = condense(std::move(findings));
  };
  std::visit(Overloaded{
                 [&](const event::Described& node) {
                   workers = node.workers;
                   inventory = node.inventory;
                   variables = node.variables;
                 },
                 [&](const event::Formed& formed) {
                   phase = NodePhase::checking;
                   place = formed.place;
                   speaks_for_job = place->node_rank == 0;
                   prints = !shares_console || speaks_for_job;
                 },
                 [&](const event::Spare&) {
                   phase = NodePhase::spare;
                   was_spare = true;
                   speaks_for_job = false;
                   prints = !shares_console;
                 },
                 [&](const event::Checked& checked) {
                   strict = checked.report.strict;
                   add(checked.report.findings);
                   if (checked.report.earlier_checks_stand) return;
                   summaries = checked.report.summaries;
                   overruled = checked.report.overruled;
                   last_checked = checked.report.findings;
                 },
                 [&](const event::Found& found) { add(found.findings); },
                 [&](const event::Monitored& monitored) { add(monitored.findings); },
                 [&](const event::Overview& overview) { ranks = overview.ranks; },
                 [&](const event::Started& started) {
                   attempt = started.attempt;
                   ranks.clear();
                   latest_findings.clear();
                   phase = NodePhase::running;
                   ++attempts;
                 },
                 [&](const event::Stopping&) { phase = NodePhase::stopping; },
                 [&](const event::WorkersGone&) { phase = NodePhase::waiting; },
                 [&](const event::Regrouping& regrouping) {
                   phase = phase == NodePhase::spare ? phase : NodePhase::waiting;
                   if (regrouping.regroup.speaks_for_job) speaks_for_job = prints = true;
                 },
                 [&](const event::Ended& ended) {
                   phase = NodePhase::ended;
                   prints = true;
                   ending = ended.ending;
                   speaks_for_job = ending->speaks_for_job;
                   add(likely_causes());
                 },
                 [](const auto&) {},
             },
             event);
  // The server repeats these two.
  return phase != before ||
         !(std::holds_alternative<event::Spare>(event) || std::holds_alternative<event::Stopping>(event));
}

Findings LaunchState::likely_causes() const {
  if (!ending || !ending->failure) return {};
  const auto* doubt = overruled ? &*overruled : fitting_finding(*ending->failure, last_checked);
  if (doubt == nullptr) return {};
  return {{"launcher.likely_cause", Severity::warning,
           text("the likely cause, unless the error shows another, is what {} found before the start: {}", doubt->id,
                doubt->message),
           doubt->fix, doubt->node}};
}

}  // namespace gpulaunch
