// What every static check of the job's software works from.
#pragma once

#include "launcher/sdk/hooks.hpp"
#include "plugins/cuda_compat/packages.hpp"
#include "plugins/libs/link_map.hpp"
#include "plugins/libs/stack.hpp"

namespace gpulaunch::cuda_compat {

using libraries::FoundBy;
using libraries::LinkFault;
using libraries::LinkMap;
using libraries::Loaded;

struct Survey {
  const Request& request;
  const Stack& stack;
  const Installed& installed;
  libraries::Loader& loader;

  [[nodiscard]] const PythonEnvironment& python() const { return request.inventory.python; }
  // Of a fault in the framework itself.
  [[nodiscard]] Severity severity() const { return stack.needs_cuda ? Severity::error : Severity::warning; }
  // "torch 2.11.0+cu130", also for a build without CUDA.
  [[nodiscard]] std::string framework() const {
    return stack.framework.empty() && python().torch ? "torch " + python().torch->version : stack.framework;
  }
};

// With links left as they are, but without "..".
inline std::string shown_path(const fs::path& path) { return real_path(path.parent_path()) / path.filename(); }
// "/opt/lib/libx.so.1, from the loader's cache"
inline std::string describe(const Loaded& library) {
  return text("{}, {}", shown_path(library.path), library.origin());
}

// The driver's libraries are not in an image, and have their own checks.
inline bool is_driver_library(std::string_view name) {
  return name.starts_with("libcuda.so") || name.starts_with("libnvidia-");
}

// A fault of the framework's own libraries.
struct LibraryFault {
  Finding finding;
  std::vector<Loaded> suspects;  // those whose replacement might cure it; none when it is no proven fault
  std::string symbol;            // when it is a missing one, which the first suspect needs
};

}  // namespace gpulaunch::cuda_compat
