// The Python packages on a search path, and their shared libraries, read from files alone. For probes.
#pragma once

#include "launcher/sdk/values.hpp"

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
GPULAUNCH_JSON(Package, name, version, root, requirements, libraries)

struct Installed {
  std::vector<Package> packages;  // each name once: the first on the path
  Strings malformed;              // metadata files

  // The first whose name matches one of the patterns, which have | between them.
  [[nodiscard]] const Package* find(const std::string& patterns) const;
  [[nodiscard]] const Package* owner_of(const fs::path& library) const;
};
GPULAUNCH_JSON(Installed, packages, malformed)

std::string normal_package_name(std::string_view name);
Installed read_installed(const PythonEnvironment& python);

// From one probe to a later one, so that a network file system is read once. Nothing where the file could not be kept.
void save_installed(const Installed& installed, const fs::path& scratch);
std::optional<Installed> take_saved_installed(const fs::path& scratch);

}  // namespace gpulaunch::cuda_compat
