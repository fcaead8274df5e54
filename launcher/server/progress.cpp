#include "launcher/server/progress.hpp"

#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

constexpr double store_wait_warning_seconds = 20;

}  // namespace

void ProgressTracker::hear(MemberId member, message::Progress progress, Instant now) {
  if (progress.attempt != attempt_) return;
  last_progress_ = std::max(last_progress_, now - from_seconds(progress.idle_seconds));
  last_collective_ = std::max(last_collective_, now - from_seconds(progress.still_seconds));
  progress_[member] = std::move(progress);
}

Strings ProgressTracker::take_warnings(const Roster& roster, const std::set<MemberId>& busy) {
  Strings warnings;
  Strings stopped;
  Strings absent;
  double waited = 0;
  for (const auto& [member, progress] : progress_) {
    if (!busy.contains(member)) continue;
    const auto name = [&, id = member](int rank) { return text("rank {} on {}", rank, roster.members().at(id).host); };
    for (const int rank : progress.stopped) {
      if (named_as_stopped_.insert(rank).second) stopped.push_back(name(rank));
    }
    if (!progress.futile_wait.empty() && !std::exchange(named_a_futile_wait_, true))
      warnings.push_back(progress.futile_wait);
    append(absent, collect(progress.absent, name));
    waited = std::max(waited, progress.waiting_seconds);
  }
  if (!stopped.empty())
    warnings.push_back(text("stopped by a signal or a debugger, so the others will wait: {}", abbreviate(stopped)));
  if (!absent.empty() && waited >= store_wait_warning_seconds && !std::exchange(named_the_absent_, true))
    warnings.push_back(
        text("other ranks have waited {:.0f} s in init_process_group for {}", waited, abbreviate(absent)));
  return warnings;
}

}  // namespace gpulaunch
