#include "launcher/report/page_past.hpp"

namespace gpulaunch {

GPULAUNCH_JSON(Timeline::Moment, time, kind, words)
GPULAUNCH_JSON(Timeline::Span, attempt, from, to, has_failed)
GPULAUNCH_JSON(Timeline, began, moments, dropped_moments, attempts, last_failure, restarts, earlier_restarts)
GPULAUNCH_JSON(PagePast, owner, written, timeline)

namespace {

constexpr std::string_view past_opening = "<!-- gpulaunch past 1 ";
constexpr std::string_view past_closing = " -->\n";

}  // namespace

bool PageOwner::follows(const PageOwner& earlier) const {
  return (instance != 0 && instance == earlier.instance) ||
         (!slurm_job.empty() && slurm_job == earlier.slurm_job && requeues > earlier.requeues);
}

std::string encode_past(const PageOwner& owner, const Timeline& timeline, double now) {
  const auto json = dump_json({{"owner", owner}, {"written", now}, {"timeline", timeline}});
  // They stand only inside strings, where they could end the comment.
  return text("{}{}{}", past_opening, replace_all(replace_all(json, "<", "\\u003c"), ">", "\\u003e"), past_closing);
}

std::optional<PagePast> read_past(std::string_view page) {
  const auto start = page.rfind(past_opening);
  if (start == std::string_view::npos) return std::nullopt;
  page.remove_prefix(start + past_opening.size());
  try {
    return parse_json(page.substr(0, page.find(past_closing))).get<PagePast>();
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

void continue_from(PagePast past, const PageOwner& owner, Timeline& timeline) {
  auto& earlier = past.timeline;
  for (auto& span : earlier.attempts) {
    // Its writer did not live to see it end.
    if (!span.to) span = {span.attempt, span.from, past.written, true};
  }
  std::erase_if(timeline.moments, [&](const auto& moment) { return moment.time <= past.written; });
  std::erase_if(timeline.attempts, [&](const auto& span) { return span.to && span.from <= past.written; });
  timeline.moments.insert(timeline.moments.begin(), earlier.moments.begin(), earlier.moments.end());
  timeline.attempts.insert(timeline.attempts.begin(), earlier.attempts.begin(), earlier.attempts.end());
  timeline.began = std::min(timeline.began, earlier.began);
  timeline.dropped_moments = earlier.dropped_moments;
  timeline.earlier_restarts = earlier.earlier_restarts + (owner.instance == past.owner.instance ? 0 : earlier.restarts);
  if (!timeline.last_failure) timeline.last_failure = std::move(earlier.last_failure);
}

}  // namespace gpulaunch
