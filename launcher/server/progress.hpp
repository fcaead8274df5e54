// What the server makes of its members' progress. No I/O.
#pragma once

#include <map>
#include <set>

#include "launcher/base/time.hpp"
#include "launcher/server/roster.hpp"

namespace gpulaunch {

// Watches one attempt.
class ProgressTracker {
 public:
  ProgressTracker(int attempt, Instant now) : attempt_(attempt), last_progress_(now), last_collective_(now) {}

  void hear(MemberId member, message::Progress progress, Instant now);
  [[nodiscard]] Instant last_progress() const { return last_progress_; }
  [[nodiscard]] Instant last_collective() const { return last_collective_; }
  // Each is given once.
  Strings take_warnings(const Roster& roster, const std::set<MemberId>& busy);

 private:
  int attempt_;
  Instant last_progress_;
  Instant last_collective_;
  std::map<MemberId, message::Progress> progress_;
  std::set<int> named_as_stopped_;
  bool named_the_absent_ = false;
  bool named_a_futile_wait_ = false;
};

}  // namespace gpulaunch
