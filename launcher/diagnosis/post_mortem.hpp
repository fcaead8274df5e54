// Works out from a worker's last words why it ended, and whether it was a cause or a victim.
#pragma once

#include <optional>
#include <string>

#include "launcher/base/signals.hpp"
#include "launcher/diagnosis/catalogue.hpp"
#include "launcher/diagnosis/stacks.hpp"

namespace gpulaunch {

struct ExitEvidence {
  ExitStatus status;
  std::string errors;       // the end of its stderr
  std::string error_json;   // what @record wrote
  std::string crash_stack;  // what faulthandler did
  HeldFacts facts;
  std::string printed;  // the end of its stdout
};

// The known errors that an exit may be. Their facts are worth looking for.
Catalogue candidates_for(const ExitEvidence& evidence, const Catalogue& site_errors);
// Fills in all but the worker's identity.
Failure explain_exit(const ExitEvidence& evidence, const Catalogue& candidates = {});
// For a worker that we stopped, given its stderr as it was before. Python can take seconds to exit after a traceback,
// and its peers notice the closed connections first.
std::optional<Failure> explain_stopped(const ExitEvidence& evidence, const Catalogue& candidates = {});

// The traceback with which a worker's stderr ends.
struct LastTraceback {
  Frames frames;
  bool lost_contact = false;
  bool timed_out = false;
};
LastTraceback read_last_traceback(std::string_view errors);

}  // namespace gpulaunch
