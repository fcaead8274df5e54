#pragma once

#include "launcher/base/time.hpp"
#include "launcher/watch/hook.hpp"
#include "launcher/watch/pace.hpp"

namespace gpulaunch {

// Sums up one worker from its profiler's ring, its Python hook and /proc. It may block on the file system.
class RankTracker {
 public:
  // The ring may be null.
  RankTracker(std::shared_ptr<SharedRing> ring, int gpu_rivals)
      : ring_(std::move(ring)), summary_{.gpu_rivals = static_cast<std::uint8_t>(std::min(gpu_rivals, UINT8_MAX))} {}

  // Time goes by these, a second apart, so that a suspension does not count.
  RankSummary look(const WatchedWorker& worker);

 private:
  struct Usage {
    Instant at;
    double running_seconds = 0;
    double waiting_seconds = 0;
  };

  [[nodiscard]] bool is_profiled() const;
  NewCalls take_hooks_calls(const HookProgress& progress);
  void note_wait(const HookProgress& progress);
  void note_groups(const HookProgress& progress);
  void note_usage();

  std::shared_ptr<SharedRing> ring_;
  PaceMeter meter_;
  RankSummary summary_;
  std::deque<Usage> usage_;
  std::uint64_t activity_ = 0;
  std::int64_t last_call_ = -1;
  std::optional<std::int64_t> last_pending_;
};

}  // namespace gpulaunch
