// The commands that look at one machine and take no part in a job. Each returns what to print.
#pragma once

#include "launcher/cli/settings.hpp"

namespace gpulaunch {

std::string show_topology(const Settings& settings, const Environment& env);
std::string take_snapshot(const Settings& settings, const std::vector<BuiltinPlugin>& builtins, const Environment& env);

}  // namespace gpulaunch
