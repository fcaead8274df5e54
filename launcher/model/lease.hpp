#pragma once

#include <algorithm>

#include "launcher/base/time.hpp"

namespace gpulaunch {

// How long a node's workers may run without word from the server. When it runs out they are frozen at once, and killed
// only a little later: a job that was suspended whole wakes with every lease expired, and has them renewed in a moment.
class Lease {
 public:
  enum class Step { none, freeze, thaw, kill };
  static constexpr auto kill_delay = 5s;

  // `never` ends it.
  void renew(Instant until) { until_ = until; }
  [[nodiscard]] bool holds(Instant now) const { return now < until_; }
  [[nodiscard]] Instant until() const { return until_; }
  [[nodiscard]] Instant next_look() const { return kill_at_ != never ? kill_at_ : until_; }

  Step look(Instant now) {
    const bool frozen = kill_at_ != never;
    if (holds(now)) {
      kill_at_ = never;
      return frozen ? Step::thaw : Step::none;
    }
    if (!frozen) {
      kill_at_ = now + kill_delay;
      return Step::freeze;
    }
    if (now < kill_at_) return Step::none;
    until_ = kill_at_ = never;
    return Step::kill;
  }

 private:
  Instant until_ = never;
  Instant kill_at_ = never;
};

}  // namespace gpulaunch
