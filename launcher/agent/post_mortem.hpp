// Works out from a worker's last words why it ended, and whether it was a cause or a victim.
#pragma once

#include <optional>
#include <string>

#include "launcher/base/signals.hpp"
#include "launcher/rendezvous/failure.hpp"

namespace gpulaunch {

struct Remains {
  ExitStatus status;
  std::string errors;          // the end of its stderr
  std::string error_json;      // what @record wrote
  bool out_of_memory = false;  // the kernel has killed something for memory during this attempt
};

// Fills in all but the worker's identity.
Failure explain_exit(const Remains& remains);
// For a worker that we stopped, given its stderr as it was before. Python can take seconds to exit after a traceback,
// and its peers notice the closed connections first.
std::optional<Failure> explain_stopped(const Remains& remains);

bool is_about_gpus(const Failure& failure);

}  // namespace gpulaunch
