#pragma once

#include "launcher/base/json.hpp"

namespace gpulaunch {

// Where a job's seconds went.
struct TimeSpent {
  double running = 0;
  double restarting = 0;  // from a failure or a stop until the workers are gone, and any pause after that
  double checking = 0;
  double waiting = 0;  // for nodes

  [[nodiscard]] double total() const { return running + restarting + checking + waiting; }
};
GPULAUNCH_JSON(TimeSpent, running, restarting, checking, waiting)

}  // namespace gpulaunch
