#pragma once

#include <array>

#include "launcher/base/environment.hpp"
#include "launcher/cli/options.hpp"

namespace gpulaunch {

inline constexpr std::array subcommands{"doctor", "env", "topo", "snapshot", "server", "status", "bad-hosts"};

struct Arguments {
  std::string subcommand;  // empty for a run
  GivenOptions options;
  Strings own_words;   // the flags, as they were typed
  Strings entrypoint;  // the script and its arguments, untouched
};

// Follows torchrun's grammar. Throws UsageError.
Arguments parse_arguments(const Strings& words);
// Adds GPULAUNCH_* and PET_* variables. An empty one counts as unset.
void add_variables(GivenOptions& options, const Environment& env);

}  // namespace gpulaunch
