// Finds libraries as glibc's dynamic loader would, without loading any.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "plugins/libs/elf.hpp"

namespace gpulaunch::libraries {

enum class FoundBy { preload, path, rpath, library_path, runpath, cache, default_directory };

struct FoundLibrary {
  fs::path path;
  FoundBy by = FoundBy::default_directory;
  std::string entry;  // of the list that led to it, as written there

  // "from LD_LIBRARY_PATH's entry /opt/lib"
  [[nodiscard]] std::string origin() const;
};

// Directories that a library's own tags add to the search.
struct OwnPaths {
  Strings rpath;
  Strings runpath;

  // A DT_RPATH also serves whatever its library loads, unless that has a DT_RUNPATH.
  static OwnPaths of(const ElfFile& file, const fs::path& path, const Strings& inherited_rpath);
};

// Opens each file once.
class Loader {
 public:
  // The reference lasts as long as the loader.
  const ElfFile& file(const fs::path& path);
  // Copies in the loader's order, `most` at most: the first is the one that loads.
  std::vector<FoundLibrary> search(std::string_view name, const std::string& library_path, const OwnPaths& own,
                                   std::size_t most);
  // Files that were come across and are not whole.
  [[nodiscard]] Strings damaged() const;

 private:
  MappedFile cache_{"/etc/ld.so.cache"};
  std::map<fs::path, ElfFile> files_;
};

// LD_PRELOAD's entries, and then /etc/ld.so.preload's.
Strings preloaded_libraries(const Environment& env);
// Every copy, in the loader's order. `requester` is the library that needs it.
std::vector<FoundLibrary> find_library(const std::string& soname, const Environment& env,
                                       const fs::path& requester = {});

}  // namespace gpulaunch::libraries
