#include "launcher/agent/time_limit.hpp"

#include "launcher/base/durations.hpp"

namespace gpulaunch {
namespace {

// Slurm counts whole seconds.
constexpr auto slurm_resolution = 1s;
constexpr Duration shortest_interval = 2s;
constexpr Duration longest_interval = 60s;
// So that a limit that has just been raised still counts.
constexpr auto last_look = 1s;

}  // namespace

TimeLimit::TimeLimit(Loop& loop, const StopPlan& plan, Instant launched, Callbacks tell)
    : loop_(loop), plan_(plan), launched_(launched), tell_(std::move(tell)), alarm_(loop) {
  if (!plan.limit_seconds) return;
  own_ = limit_of(*plan.limit_seconds, launched + from_seconds(*plan.limit_seconds));
  set_alarm({});
}

TimeLimit::Limit TimeLimit::limit_of(double seconds, Instant end) const {
  return {end - from_seconds(plan_.seconds_before(seconds)), end};
}

void TimeLimit::set_alarm(Limit slurms) {
  alarm_.set(std::min(own_.stop, slurms.stop), [this, slurms] {
    const double left = std::max(to_seconds(std::min(own_.end, slurms.end) - Clock::now()), 0.0);
    tell_.stop({grace_within(left),
                text("{} before {} time limit", describe_duration(left), slurms.end < own_.end ? "Slurm's" : "its")});
  });
}

Async<> TimeLimit::follow_slurm(SlurmController& slurm, const Environment& env) {
  Limit limit;
  for (bool is_first = true;; is_first = false) {
    const auto asked = Clock::now();
    const auto job = co_await slurm.read_job();
    co_await throw_if_cancelled();
    // From Slurm 23.02 on, and so also in a container without scontrol.
    const auto end_time = parse_number(value_of(env, "SLURM_JOB_END_TIME"));
    if (job && job->limit_seconds) {
      const double seconds = *job->limit_seconds;
      limit = limit_of(seconds, asked + from_seconds(seconds - job->run_seconds) - slurm_resolution);
      if (is_first && plan_.before_seconds >= seconds) {
        tell_.warn(text("--stop-before is not within Slurm's time limit of {}, so the workers are stopped halfway",
                        describe_duration(seconds)));
      }
    } else if (job) {
      limit = {};
    } else if (is_first && end_time) {
      const auto end = Clock::now() + from_seconds(*end_time - seconds_since_epoch());
      limit = limit_of(to_seconds(end - launched_), end);
    } else if (is_first && !plan_.limit_seconds) {
      tell_.warn(
          text("Slurm's time limit is unknown, so no stop is planned yet: {}. Give --time-limit", slurm.trouble()));
    }
    set_alarm(limit);
    const auto interval = std::clamp((limit.end - limit.stop) / 4, shortest_interval, longest_interval);
    const auto until_last_look = limit.stop - last_look - Clock::now();
    const auto pause = until_last_look > last_look ? std::min(interval, until_last_look) : interval;
    co_await pause_for(loop_, limit.end == never ? longest_interval : pause);
  }
}

}  // namespace gpulaunch
