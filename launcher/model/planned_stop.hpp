// Stopping a job ahead of its time limit, so that it can save.
#pragma once

#include "launcher/base/json.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {

// What the user asked for.
struct StopPlan {
  int signal = 0;  // 0 for no planned stop
  std::optional<double> limit_seconds;
  std::optional<double> before_seconds;

  // How long before a limit of that length the signal goes out. It is less than asked where that would be at once.
  [[nodiscard]] double seconds_before(double limit) const;
};

// What the workers get of the time from the signal to the limit. The rest is for the launcher's own end.
double grace_within(double seconds);

// One that has come.
struct PlannedStop {
  double grace_seconds = 0;
  std::string reason;
  std::string script;
};
GPULAUNCH_JSON(PlannedStop, grace_seconds, reason, script)

// How a worker took it.
enum class StopEnd { in_time, no_handler, failed, killed };
GPULAUNCH_JSON_ENUM(StopEnd, "in_time", "no_handler", "failed", "killed")

StopEnd judge_stop(ExitStatus status, int signal, bool had_handler, bool ran_out_of_time);

struct RankTally {
  int count = 0;
  std::vector<int> ranks;  // the lowest, since every node gets this
};
GPULAUNCH_JSON(RankTally, count, ranks)

RankTally tally_of(std::vector<int> ranks);

struct StopReport {
  std::string signal;
  std::string script;
  RankTally in_time;
  RankTally no_handler;
  RankTally failed;
  RankTally killed;
};
GPULAUNCH_JSON(StopReport, signal, script, in_time, no_handler, failed, killed)

}  // namespace gpulaunch
