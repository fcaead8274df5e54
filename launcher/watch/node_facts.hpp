// Looks at a failed worker's node for the facts that would confirm a known error.
#pragma once

#include <set>

#include "launcher/diagnosis/catalogue.hpp"

namespace gpulaunch {

struct FactQuery {
  std::string host;
  int world_size = 1;
  int workers = 0;
  int gpus = 0;
  Strings command;
  Environment env;
  std::string errors;  // the end of its stderr
  std::int64_t oom_kills_before = 0;
  std::string passed_signal;  // the name of the one that ended it, if gpulaunch had passed that on
};

// On the whole machine, since it booted.
std::int64_t count_oom_kills();
// The figures of one that holds. It may block on any mounted file system.
std::optional<std::string> look_for(Fact fact, const FactQuery& query);

}  // namespace gpulaunch
