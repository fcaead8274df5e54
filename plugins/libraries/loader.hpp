// Finds libraries as glibc's dynamic loader would, without loading any.
#pragma once

#include <string>
#include <vector>

#include "launcher/base/files.hpp"

namespace gpulaunch::libraries {

enum class FoundBy { preload, rpath, library_path, runpath, cache, default_directory };

struct FoundLibrary {
  fs::path path;
  FoundBy by = FoundBy::default_directory;
  std::string entry;  // of the list that led to it, as written there
};

// Every copy, in the loader's order: the first is the one that loads. `requester` is the library that needs it.
std::vector<FoundLibrary> find_library(const std::string& soname, const Environment& env,
                                       const fs::path& requester = {});
// The paths that the content of /etc/ld.so.cache has for a name, in its order.
Strings look_up_in_cache(std::string_view cache, std::string_view soname);

}  // namespace gpulaunch::libraries
