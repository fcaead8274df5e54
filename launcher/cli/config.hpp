#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "launcher/base/files.hpp"
#include "launcher/cli/options.hpp"
#include "launcher/model/settings.hpp"

namespace gpulaunch {

struct Configuration {
  GivenOptions options;
  std::vector<PluginSpec> plugins;  // in the order in which they run
};

// The built-in configuration, configs/default.toml. Its plugins are the built-in ones, with all their settings.
Configuration default_configuration();
// Lays a user's file over the defaults. Programs are looked for from `path` and on env's PATH. Throws UsageError.
Configuration parse_configuration(std::string_view source, const fs::path& path, const Environment& env);
Configuration load_configuration(const fs::path& path, const Environment& env);

}  // namespace gpulaunch
