// The commands that are no node of a job. Each returns what to print.
#pragma once

#include "launcher/cli/read_settings.hpp"
#include "launcher/sdk/plugin.hpp"

namespace gpulaunch {

std::string show_topology(const Settings& settings, const Environment& env);
std::string take_snapshot(const Settings& settings, const std::vector<BuiltinPlugin>& builtins, const Environment& env);
std::string show_status(const Settings& settings, const Environment& env);
std::string manage_bad_hosts(const Settings& settings, const Environment& env);
[[noreturn]] void serve_jobs(const Settings& settings);

}  // namespace gpulaunch
