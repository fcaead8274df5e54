#pragma once

#include "launcher/base/fd.hpp"
#include "launcher/cli/read_settings.hpp"
#include "launcher/placement/place.hpp"
#include "launcher/sdk/plugin.hpp"

namespace gpulaunch {

struct Invocation {
  Strings words;
  // For a node that was started over ssh
  std::optional<SshNode> over_ssh;
  Fd control;
  std::string callers_files;
};

// Places the job, and then starts its nodes or becomes one. Returns the exit status, or throws LaunchError.
int launch(Settings settings, const std::vector<BuiltinPlugin>& builtins, Environment env, Invocation invocation);

// From --token-file or the variable; empty without one. Throws UsageError.
std::string read_token(const std::optional<Given>& file, const Environment& env);

}  // namespace gpulaunch
