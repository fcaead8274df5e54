// Finds a rank's steps in its calls, and how much of each is its own work. No I/O.
#pragma once

#include <deque>

#include "launcher/profiler/shared_ring.hpp"

namespace gpulaunch {

class PaceMeter {
 public:
  // Enough for eight steps of 4,096 calls.
  static constexpr std::size_t most_calls = 1U << 15U;

  void add(const NewCalls& fresh);
  [[nodiscard]] const Pace& pace() const { return pace_; }
  // Those in which its steps make every member wait for all the others.
  [[nodiscard]] const std::vector<GroupId>& groups() const { return groups_; }

  // In nanoseconds.
  struct Step {
    std::int64_t ended = 0;
    std::int64_t duration = 0;
    std::int64_t work = 0;
    std::int64_t gpu_work = 0;
  };

 private:
  std::deque<TimedCall> calls_;  // since the last gap
  std::vector<Step> steps_;
  std::vector<Step> steps_before_gap_;
  std::deque<std::uint32_t> spreads_;
  std::uint32_t pattern_ = 0;
  std::int64_t sizes_repeat_until_ = 0;
  std::vector<GroupId> groups_;
  Pace pace_;
};

}  // namespace gpulaunch
