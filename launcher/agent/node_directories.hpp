#pragma once

#include "launcher/protocol/job_address.hpp"
#include "launcher/workers/worker_logs.hpp"

namespace gpulaunch {

// A node's temporary directories. Its agent removes them, or else its keeper.
struct NodeDirectories {
  explicit NodeDirectories(const Environment& env) : scratch(env, scratch_prefix), logs(env, "torchelastic_") {}

  void remove() const {
    scratch.remove();
    tidy_logs(logs);
  }

  TemporaryPath scratch;
  TemporaryPath logs;  // kept if the workers left files there
};

}  // namespace gpulaunch
