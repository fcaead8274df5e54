#include "launcher/report/timeline.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/diagnosis/long_waits.hpp"
#include "launcher/report/text_report.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t most_moments = 200;
constexpr std::size_t most_attempts = 1000;
constexpr std::size_t most_columns = 128;

// The greater, so that a bad minute still shows after weeks.
void merge_into(Timeline::Column& column, const Timeline::Column& later) {
  auto& percents = column.late_percent;
  percents.resize(std::max(percents.size(), later.late_percent.size()), Timeline::unknown);
  for (std::size_t rank = 0; rank < later.late_percent.size(); ++rank) {
    if (const auto added = later.late_percent[rank]; added != Timeline::unknown)
      percents[rank] = percents[rank] == Timeline::unknown ? added : std::max(percents[rank], added);
  }
  column.to = later.to;
  column.samples += later.samples;
}

std::string name_alarms(const Findings& findings) {
  Strings ids;
  for (const auto& finding : findings) {
    if (finding.severity <= Severity::warning) add_once(ids, finding.id);
  }
  return ids.empty() ? "no warning" : abbreviate(ids);
}

}  // namespace

void Timeline::note(double time, std::string kind, std::string words) {
  moments.push_back({time, std::move(kind), std::move(words)});
  for (; moments.size() > most_moments; ++dropped_moments) moments.pop_front();
}

void Timeline::add_lateness(const std::vector<RankView>& ranks, int world_size, double now) {
  if (attempts.empty()) return;
  Column sample{std::max(columns.empty() ? 0 : columns.back().to, attempts.back().from), now, 1,
                std::vector(world_size, unknown)};
  for (const auto& rank : ranks) {
    if (rank.rank < 0 || rank.rank >= world_size || !rank.late_seconds || !(rank.step_seconds > 0)) continue;
    sample.late_percent[rank.rank] =
        static_cast<std::uint8_t>(std::clamp(100 * *rank.late_seconds / rank.step_seconds.value_or(1), 0.0, 100.0));
  }
  if (!columns.empty() && columns.back().samples < samples_in_column_) return merge_into(columns.back(), sample);
  if (columns.size() == most_columns) {
    for (std::size_t place = 0; place < most_columns / 2; ++place) {
      auto merged = std::move(columns[2 * place]);
      merge_into(merged, columns[2 * place + 1]);
      columns[place] = std::move(merged);
    }
    columns.resize(most_columns / 2);
    samples_in_column_ *= 2;
  }
  columns.push_back(std::move(sample));
}

void Timeline::end_attempt(const std::optional<Failure>& failure, double now) {
  slow_notices.clear();
  wait_notice.reset();
  if (failure) last_failure = failure;
  if (attempts.empty()) return;
  attempts.back().to = attempts.back().to.value_or(now);
  attempts.back().has_failed = attempts.back().has_failed || failure;
}

void Timeline::add_notice(const message::Notice& notice, double now) {
  if (notice.id == "watch.slow_rank" && !notice.ranks.empty()) slow_notices[notice.ranks.front()] = notice;
  for (const int rank : notice.id == "watch.recovered" ? notice.ranks : std::vector<int>()) slow_notices.erase(rank);
  if (notice.id == "watch.long_wait") wait_notice = notice;
  note(now, notice.is_warning ? "warning" : "note", notice.words);
}

void Timeline::add(const Event& event, const LaunchState& state, double now) {
  if (began == 0) began = now;
  std::visit(Overloaded{
                 [&](const event::Formed& formed) {
                   restarts = formed.place.history.restarts;
                   note(now, "formed", describe_job(state, false));
                 },
                 [&](const event::Checked& checked) {
                   if (!checked.report.earlier_checks_stand) note(now, "checked", name_alarms(checked.report.findings));
                 },
                 [&](const event::Started& started) {
                   attempts.push_back({started.attempt, now});
                   if (attempts.size() > most_attempts) attempts.pop_front();
                   note(now, "started", text("attempt {}", started.attempt));
                 },
                 [&](const event::Notice& heard) { add_notice(heard.notice, now); },
                 [&](const event::Monitored& monitored) {
                   for (const auto& finding : monitored.findings) {
                     note(now, finding.ignored ? "ignored" : std::string(name_of(finding.severity)),
                          text("on {}: {}", finding.node, finding.message));
                   }
                 },
                 [&](const event::Overview& overview) {
                   add_lateness(overview.ranks, state.place.value_or(message::Assigned()).world_size, now);
                   const auto waits_on = [](const RankView& rank) {
                     return !rank.waits_in.empty() && rank.idle_seconds >= long_wait_seconds;
                   };
                   if (std::ranges::none_of(overview.ranks, waits_on)) wait_notice.reset();
                 },
                 [&](const event::Stopping& stopping) { note(now, "stopping", stopping.order.reason); },
                 [&](const event::WorkersGone&) { end_attempt(std::nullopt, now); },
                 [&](const event::Regrouping& regrouping) {
                   const auto& regroup = regrouping.regroup;
                   restarts = regroup.history.restarts;
                   end_attempt(regroup.after, now);
                   if (regroup.after) note(now, "failed", summary_of(*regroup.after));
                   if (!regroup.reason.empty()) note(now, "restarting", regroup.reason);
                 },
                 [&](const event::Ended& ended) {
                   const auto& ending = ended.ending;
                   end_attempt(ending.failure, now);
                   const auto why = ending.failure ? summary_of(*ending.failure) : ending.reason;
                   note(now, ending.failure ? "failed" : "ended",
                        text("status {}{}{}", ending.status, why.empty() ? "" : ": ", why));
                 },
                 [&](const event::Requeuing& requeuing) { note(now, "requeuing", requeuing.words); },
                 [](const auto&) {},
             },
             event);
}

}  // namespace gpulaunch
