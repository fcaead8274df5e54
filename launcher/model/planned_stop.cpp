#include "launcher/model/planned_stop.hpp"

#include <algorithm>
#include <csignal>

#include "launcher/base/status.hpp"

namespace gpulaunch {

double StopPlan::seconds_before(double limit) const {
  constexpr double usual = 120;
  return before_seconds && *before_seconds < limit ? *before_seconds
                                                   : std::min(before_seconds.value_or(usual), limit / 2);
}

double grace_within(double seconds) {
  constexpr double longest_ending = 10;
  return std::max(seconds - std::min(seconds / 4, longest_ending), 0.0);
}

StopEnd judge_stop(ExitStatus status, int signal, bool had_handler, bool ran_out_of_time) {
  if (status.succeeded()) return StopEnd::in_time;
  // Python always has one for SIGINT, and dies of that signal when nothing catches KeyboardInterrupt.
  if (!had_handler || (signal == SIGINT && status.signal == SIGINT)) return StopEnd::no_handler;
  if (ran_out_of_time) return StopEnd::killed;
  // A handler often ends by raising the signal again, or with its status.
  return status.as_shell_status() == exit_status::from_signal(signal) ? StopEnd::in_time : StopEnd::failed;
}

RankTally tally_of(std::vector<int> ranks) {
  constexpr std::size_t most_listed = 256;
  const auto count = static_cast<int>(ranks.size());
  std::ranges::sort(ranks);
  ranks.resize(std::min(ranks.size(), most_listed));
  return {count, std::move(ranks)};
}

}  // namespace gpulaunch
