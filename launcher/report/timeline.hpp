// A job's past, for its page. It stays small however long the job runs. No I/O and no clock.
#pragma once

#include <deque>

#include "launcher/report/launch_state.hpp"

namespace gpulaunch {

// Times are seconds since the epoch.
struct Timeline {
  static constexpr std::uint8_t unknown = UINT8_MAX;

  struct Moment {
    double time = 0;
    std::string kind;  // "warning", "failed", or a plain word
    std::string words;
  };
  struct Span {
    int attempt = 0;
    double from = 0;
    std::optional<double> to;
    bool has_failed = false;
  };
  struct Column {
    double from = 0;
    double to = 0;
    int samples = 1;
    std::vector<std::uint8_t> late_percent;  // of a step, by rank
  };

  // After the state has taken it.
  void add(const Event& event, const LaunchState& state, double now);

  double began = 0;
  std::deque<Moment> moments;
  int dropped_moments = 0;
  std::deque<Span> attempts;
  std::vector<Column> columns;
  std::optional<Failure> last_failure;
  int restarts = 0;
  int earlier_restarts = 0;                     // before the last requeue
  std::map<int, message::Notice> slow_notices;  // by rank
  std::optional<message::Notice> wait_notice;

 private:
  void note(double time, std::string kind, std::string words);
  void add_notice(const message::Notice& notice, double now);
  void add_lateness(const std::vector<RankView>& ranks, int world_size, double now);
  void end_attempt(const std::optional<Failure>& failure, double now);

  int samples_in_column_ = 1;
};

}  // namespace gpulaunch
