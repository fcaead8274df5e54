// The switches above this machine, from the top down, as the user or Slurm names them. No I/O. Every error is a
// UsageError, which starts with `place` or `path`.
#pragma once

#include "launcher/base/environment.hpp"

namespace gpulaunch {

// "spine1/leaf4", or "spine1.leaf4".
Strings parse_switches(std::string_view path, const std::string& place);
// One path, or a list of hosts and their path on each line. Nothing where no line is for one of our names.
std::optional<Strings> find_switches(std::string_view content, const std::string& path, const Strings& own_names);
// Empty where Slurm knows none.
Strings slurm_switches(const Environment& env);

}  // namespace gpulaunch
