// Packages that are known not to work together, as data. docs/software.md has the format.
#pragma once

#include "launcher/sdk/hooks.hpp"
#include "plugins/cuda_compat/packages.hpp"

namespace gpulaunch::cuda_compat {

// Holds when all that it names does.
struct Rule {
  std::string name;
  Severity severity = Severity::warning;
  std::string message;
  std::string fix;
  bool is_sites = false;
  std::map<std::string, Strings> packages;  // ranges by name; one range is enough
  Strings versions_differ;
  // A patched copy keeps its version number, so its source has the last word.
  std::string file;
  std::string file_has;
  std::string file_lacks;
};

// The site's, and the built-in ones that those do not replace. Throws UsageError.
std::vector<Rule> load_rules(const JobInfo& job);
Findings apply_rules(const std::vector<Rule>& rules, const Installed& installed, const PythonEnvironment& python);

}  // namespace gpulaunch::cuda_compat
