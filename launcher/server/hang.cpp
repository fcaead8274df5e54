#include "launcher/server/hang.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"

namespace gpulaunch {
namespace {

constexpr double store_wait_warning_seconds = 20;
constexpr std::size_t most_groups_shown = 6;

struct StackGroup {
  std::vector<int> ranks;
  std::string stack;
  std::int64_t collectives = INT64_MAX;  // the fewest
  std::string last_collective;

  [[nodiscard]] auto oddness() const { return std::pair(ranks.size(), collectives); }
  [[nodiscard]] std::string name() const {
    return text("rank{} {}", ranks.size() == 1 ? "" : "s", describe_ranks(ranks));
  }
};

}  // namespace

std::string describe_ranks(const std::vector<int>& ascending) {
  Strings runs;
  for (std::size_t first = 0, last = 0; first < ascending.size(); first = ++last) {
    while (last + 1 < ascending.size() && ascending[last + 1] - 1 == ascending[last]) ++last;
    runs.push_back(first == last ? text("{}", ascending[first]) : text("{}-{}", ascending[first], ascending[last]));
  }
  return abbreviate(runs);
}

void HangDetector::hear(MemberId member, message::Progress progress, Instant now) {
  if (progress.attempt != attempt_) return;
  last_progress_ = std::max(last_progress_, now - from_seconds(progress.idle_seconds));
  progress_[member] = std::move(progress);
}

Strings HangDetector::take_warnings(const Roster& roster, const std::set<MemberId>& busy) {
  Strings stopped;
  Strings absent;
  double waited = 0;
  for (const auto& [member, progress] : progress_) {
    if (!busy.contains(member)) continue;
    const auto name = [&, id = member](int rank) { return text("rank {} on {}", rank, roster.members().at(id).host); };
    for (const int rank : progress.stopped) {
      if (named_as_stopped_.insert(rank).second) stopped.push_back(name(rank));
    }
    append(absent, collect(progress.absent, name));
    waited = std::max(waited, progress.waiting_seconds);
  }
  Strings warnings;
  if (!stopped.empty())
    warnings.push_back(text("stopped by a signal or a debugger, so the others will wait: {}", abbreviate(stopped)));
  if (!absent.empty() && waited >= store_wait_warning_seconds && !std::exchange(named_the_absent_, true))
    warnings.push_back(
        text("other ranks have waited {:.0f} s in init_process_group for {}", waited, abbreviate(absent)));
  return warnings;
}

void HangDetector::add(const std::string& host, message::Traces traces) {
  for (auto& trace : traces.ranks) {
    const int rank = trace.rank;
    traces_[rank] = {host, std::move(trace)};
  }
  if (nccl_status_.empty()) nccl_status_ = std::move(traces.nccl_status);
}

Failure HangDetector::describe_hang(double seconds, const Strings& unheard) const {
  std::map<std::string, StackGroup> by_stack;
  for (const auto& [rank, entry] : traces_) {
    auto& group = by_stack[entry.trace.stack];
    group.stack = entry.trace.stack;
    group.ranks.push_back(rank);
    if (entry.trace.collectives >= group.collectives) continue;
    group.collectives = entry.trace.collectives;
    group.last_collective = entry.trace.last_collective;
  }
  auto groups = collect(by_stack, [](const auto& entry) { return entry.second; });
  std::ranges::sort(groups, {}, &StackGroup::oddness);

  Failure hang{.kind = FailureKind::hang,
               .status = exit_status::job_broken,
               .detail = text("no worker made progress for {:g} s", seconds)};
  if (!unheard.empty()) {
    hang.host = unheard.front();
    hang.detail += text(", and {} did not answer", abbreviate(unheard));
  } else if (groups.size() > 1 && groups[0].oddness() < groups[1].oddness()) {
    hang.rank = groups.front().ranks.front();
    hang.host = traces_.at(hang.rank).host;
    hang.detail += text(". The odd one out is {}, on {}", groups.front().name(), hang.host);
  } else if (traces_.size() > 1) {
    hang.detail += groups.size() == 1 ? ". Every rank is at the same place" : ". No rank stands out";
  }
  Strings lines;
  for (const auto& group : groups) {
    // The oddest, and the largest.
    if (lines.size() / 2 + 1 >= most_groups_shown && &group != &groups.back()) continue;
    lines.push_back(
        text("{}{}:", group.name(), group.last_collective.empty() ? "" : ", last in " + group.last_collective));
    lines.push_back(group.stack);
  }
  if (!nccl_status_.empty()) append(lines, {"NCCL's status:", nccl_status_});
  hang.output = join(lines, "\n");
  return hang;
}

}  // namespace gpulaunch
