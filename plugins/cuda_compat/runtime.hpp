// The framework's own libraries as they will really load, and the repair of a copy that shadows the job's. For probes.
#pragma once

#include "plugins/cuda_compat/survey.hpp"

namespace gpulaunch::cuda_compat {

struct Runtime {
  Environment env;  // the workers', with the repairs
  std::vector<Change> repairs;
  std::string cudnn;
  Findings findings;
};

Runtime check_runtime(const Survey& survey);

// Completes "SUBJECT ...".
std::string describe_fault(const LinkFault& fault);

}  // namespace gpulaunch::cuda_compat
