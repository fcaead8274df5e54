// The Python packages on a search path, and their shared libraries, read from files alone. For probes.
#pragma once

#include "launcher/base/files.hpp"
#include "launcher/inventory/inventory.hpp"

namespace gpulaunch::cuda_compat {

struct Package {
  std::string name;     // in lower case, with hyphens
  std::string version;  // empty for code that no installer put there
  fs::path root;        // the directory on the search path
  Strings requirements;
  Strings libraries;  // from the root

  // "flash-attn 2.8.1"
  [[nodiscard]] std::string label() const { return version.empty() ? name : text("{} {}", name, version); }
  // The version that it asks for with ==, of a package whose name matches; empty when it does not.
  [[nodiscard]] std::string pin_on(const std::string& pattern) const;
};

struct Installed {
  std::vector<Package> packages;  // each name once: the first on the path
  Strings malformed;              // metadata files

  // The first whose name matches one of the patterns, which have | between them.
  [[nodiscard]] const Package* find(const std::string& patterns) const;
  [[nodiscard]] const Package* owner_of(const fs::path& library) const;
};

std::string normal_package_name(std::string_view name);
Installed read_installed(const PythonEnvironment& python);

}  // namespace gpulaunch::cuda_compat
