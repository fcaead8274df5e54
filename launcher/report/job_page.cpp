#include "launcher/report/job_page.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/diagnosis/ranks.hpp"
#include "launcher/report/html.hpp"
#include "launcher/report/pictures.hpp"
#include "launcher/report/rank_table.hpp"
#include "launcher/report/text_report.hpp"
#include "launcher/report/timeline_picture.hpp"

namespace gpulaunch {
namespace {

constexpr int refresh_seconds = 5;
constexpr std::size_t most_rank_rows = 16;
constexpr std::size_t most_reasons = 4;

struct PageVerdict {
  const char* kind;
  std::string headline;
  Strings reasons;
};

PageVerdict judge_ending(const message::End& ending, const LaunchState& state) {
  if (ending.status == exit_status::success) return {"ok", "Succeeded"};
  PageVerdict verdict{"failed", text("Failed, with status {}", ending.status)};
  if (ending.failure) {
    verdict.reasons = {summary_of(*ending.failure)};
    if (const auto cure = ending.failure->diagnosis.value_or(Diagnosis()).cure; !cure.empty())
      verdict.reasons.push_back("Fix: " + cure);
  } else if (ending.stop) {
    verdict = {"warning", "Unfinished: stopped for its time limit", describe_stop(*ending.stop)};
  } else if (ending.status == exit_status::check_failed) {
    verdict = {"failed", "Refused: a check failed", describe_cause(state)};
  } else {
    verdict = {"warning", text("Ended, with status {}", ending.status), {ending.reason}};
  }
  return verdict;
}

PageVerdict judge_job(const LaunchState& state, const Timeline& timeline) {
  if (state.ending) return judge_ending(*state.ending, state);
  if (state.phase == NodePhase::stopping) return {"warning", "Stopping", {timeline.moments.back().words}};
  if (state.phase != NodePhase::running) return {"", state.attempts == 0 ? "Starting" : "Restarting"};
  if (const auto& wait = timeline.wait_notice)
    return {"", wait->ranks.empty() ? "Waiting" : "Waiting for " + name_ranks(wait->ranks), {wait->words}};
  if (timeline.slow_notices.empty()) return {"ok", "Running"};
  PageVerdict verdict{"warning"};
  std::vector<int> ranks;
  for (const auto& [rank, notice] : timeline.slow_notices) {
    append(ranks, notice.ranks);
    verdict.reasons.push_back(notice.words);
  }
  verdict.headline = "Running, slowed by " + name_ranks(ranks);
  return verdict;
}

std::string verdict_header(PageVerdict verdict, const LaunchState& state, const Timeline& timeline, double now) {
  auto markup = text("<header class=\"{}\"><h1>{}</h1>\n", verdict.kind, escape_html(verdict.headline));
  verdict.reasons.resize(std::min(verdict.reasons.size(), most_reasons));
  for (const auto& reason : verdict.reasons) markup += text("<p>{}</p>\n", escape_html(reason));
  const auto facts =
      text("{}; {} since the start; {}. Written {}.",
           state.place ? text("Job {}: {}", state.place->run_id, describe_job(state, false)) : "The job has not formed",
           describe_age(now - timeline.began), counted(timeline.earlier_restarts + timeline.restarts, "restart"),
           local_time(now, "%F %T %Z"));
  return markup + text("<p><small>{}</small></p></header>\n", escape_html(facts));
}

Rows moment_rows(const Timeline& timeline, double now) {
  constexpr double day = 86400;
  Rows rows{{"Time", "Event", ""}};
  if (timeline.dropped_moments > 0) rows.push_back({"", "", counted(timeline.dropped_moments, "earlier event")});
  for (const auto& [time, kind, words] : timeline.moments)
    rows.push_back({local_time(time, now - timeline.began < day ? "%T" : "%F %T"), kind, words});
  return rows;
}

std::string ranks_section(const LaunchState& state) {
  const auto& ranks = state.ranks;
  const auto which =
      ranks.size() > most_rank_rows ? text("The {} of {} that stand out most. ", most_rank_rows, ranks.size()) : "";
  return titled(state.phase == NodePhase::running ? "Ranks" : "Ranks, when last seen running",
                html_table(rank_rows(ranks, most_rank_rows)),
                escape_html(text("{}Watched through {}.", which, describe_sources(ranks))));
}

}  // namespace

std::string job_page(const LaunchState& state, const Timeline& timeline, double now) {
  const auto verdict = judge_job(state, timeline);
  auto page = page_head(verdict.headline + " - gpulaunch", state.ending ? 0 : refresh_seconds);
  page += verdict_header(verdict, state, timeline, now);
  page += titled("Timeline", timeline_picture(timeline, now) + html_table(moment_rows(timeline, now)));
  if (const auto& ending = state.ending; ending && ending->has_restarted && ending->spent)
    page += titled("Where the time went",
                   text("<p>In this launch, {}.</p>", escape_html(describe_time_spent(*ending->spent))));
  page += ranks_section(state);
  page += titled("Checks", html_table(check_rows(state)));
  page += titled("Findings", html_table(finding_rows(condense(state.findings))));
  if (const auto& failure = timeline.last_failure) {
    const bool ended_the_job = state.ending && state.ending->failure;
    const auto lines = ended_the_job ? describe_ending(*state.ending) : describe_failure(*failure);
    page += titled(ended_the_job ? "The failure" : "The last failure",
                   text("<pre>{}</pre>", join(collect(lines, escape_html), "\n")));
  }
  return page + "</html>\n";
}

}  // namespace gpulaunch
