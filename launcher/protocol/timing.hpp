// The times that the server and its agents must agree on.
#pragma once

#include "launcher/base/time.hpp"

namespace gpulaunch {

inline constexpr double default_lease_seconds = 60;

struct Timing {
  explicit Timing(double lease_seconds = 0)
      : lease(from_seconds(lease_seconds)),
        heartbeat(has_lease() ? std::clamp<Duration>(lease / 6, 50ms, 1s) : 1s),
        silence(has_lease() ? std::min<Duration>(lease / 2, 5s) : 5s) {}

  [[nodiscard]] bool has_lease() const { return lease > Duration::zero(); }
  // From a node's last word until its workers have surely stopped. The margin is for clocks and for the signal.
  [[nodiscard]] Duration certainty() const { return lease + lease / 50 + 1s; }

  Duration lease;
  Duration heartbeat;
  Duration silence;  // after which a peer is named
};

// Leaves out the time for which its owner was suspended, which would look like everyone else's silence. The owner must
// read it at every heartbeat.
class WakingClock {
 public:
  explicit WakingClock(Instant now) : last_(now) {}

  Instant read(Instant now, Duration heartbeat) {
    if (now - last_ > 2 * heartbeat) asleep_ += now - last_ - heartbeat;
    last_ = now;
    return now - asleep_;
  }
  [[nodiscard]] Instant real(Instant waking) const { return waking == never ? never : waking + asleep_; }

 private:
  Instant last_;
  Duration asleep_{};
};

}  // namespace gpulaunch
