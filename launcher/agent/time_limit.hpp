#pragma once

#include "launcher/model/planned_stop.hpp"
#include "launcher/slurm/controller.hpp"

namespace gpulaunch {

// Says when it is time for a planned stop: by --time-limit or by Slurm's limit, whichever comes first.
class TimeLimit {
 public:
  struct Callbacks {
    std::function<void(PlannedStop)> stop;
    std::function<void(std::string)> warn;
  };

  TimeLimit(Loop& loop, const StopPlan& plan, Instant launched, Callbacks tell);

  // Keeps asking, since an administrator may change the limit. One node does that for all.
  Async<> follow_slurm(SlurmController& slurm, const Environment& env);
  void cancel() { alarm_.cancel(); }

 private:
  struct Limit {
    Instant stop = never;
    Instant end = never;
  };
  [[nodiscard]] Limit limit_of(double seconds, Instant end) const;
  void set_alarm(Limit slurms);

  Loop& loop_;
  const StopPlan& plan_;
  Instant launched_;
  Callbacks tell_;
  Limit own_;
  Alarm alarm_;
};

}  // namespace gpulaunch
