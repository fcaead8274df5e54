// Works out from a worker's last words why it ended, and whether it was a cause or a victim.
#pragma once

#include <optional>
#include <string>

#include "launcher/base/signals.hpp"
#include "launcher/model/failure.hpp"

namespace gpulaunch {

struct ExitEvidence {
  ExitStatus status;
  std::string errors;          // the end of its stderr
  std::string error_json;      // what @record wrote
  bool out_of_memory = false;  // the kernel has killed something for memory during this attempt
};

// Fills in all but the worker's identity.
Failure explain_exit(const ExitEvidence& evidence);
// For a worker that we stopped, given its stderr as it was before. Python can take seconds to exit after a traceback,
// and its peers notice the closed connections first.
std::optional<Failure> explain_stopped(const ExitEvidence& evidence);

}  // namespace gpulaunch
