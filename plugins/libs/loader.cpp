#include "plugins/libs/loader.hpp"

#include <array>

#include "launcher/sdk/values.hpp"

namespace gpulaunch::libraries {
namespace {

constexpr std::string_view cache_magic = "glibc-ld.so.cache1.1";
constexpr std::size_t cache_header_size = 48;
constexpr std::size_t cache_entry_size = 24;

constexpr std::array default_directories{"/lib/x86_64-linux-gnu",
                                         "/usr/lib/x86_64-linux-gnu",
                                         "/lib/aarch64-linux-gnu",
                                         "/usr/lib/aarch64-linux-gnu",
                                         "/lib64",
                                         "/usr/lib64",
                                         "/lib",
                                         "/usr/lib"};

Strings look_up_in_cache(std::string_view cache, std::string_view soname) {
  // Before glibc 2.32, a table in an older format comes first.
  cache = bytes_from(cache, cache.find(cache_magic));
  const auto number_at = [&](std::size_t offset) { return record_at<std::uint32_t>(cache, offset).value_or(0); };
  const auto entries = std::min<std::size_t>(number_at(cache_magic.size()), cache.size() / cache_entry_size);
  Strings paths;
  for (std::size_t i = 0; i < entries; ++i) {
    const auto entry = cache_header_size + i * cache_entry_size;
    const auto key = bytes_from(cache, number_at(entry + 4));
    if (key.starts_with(soname) && string_at(key, 0) == soname)
      paths.emplace_back(string_at(cache, number_at(entry + 8)));
  }
  return paths;
}

// $ORIGIN is the directory that the library was found in, even when the file there is a link.
Strings expand(std::string_view list, const fs::path& library) {
  const auto origin = library.parent_path().string();
  return split(replace_all(replace_all(list, "${ORIGIN}", origin), "$ORIGIN", origin), ':');
}

}  // namespace

std::string FoundLibrary::origin() const {
  switch (by) {
    case FoundBy::preload:
      return "from LD_PRELOAD";
    case FoundBy::library_path:
      return text("from the entry '{}' of LD_LIBRARY_PATH", entry);
    case FoundBy::cache:
      return "from the loader's cache";
    case FoundBy::default_directory:
      return "from the system's directory";
    default:
      return "the job's own";
  }
}

OwnPaths OwnPaths::of(const ElfFile& file, const fs::path& path, const Strings& inherited_rpath) {
  OwnPaths own{file.runpath().empty() ? expand(file.rpath(), path) : Strings(), expand(file.runpath(), path)};
  for (const auto& directory : inherited_rpath) add_once(own.rpath, directory);
  return own;
}

const ElfFile& Loader::file(const fs::path& path) { return files_.try_emplace(path, path).first->second; }

std::vector<FoundLibrary> Loader::search(std::string_view name, const std::string& library_path, const OwnPaths& own,
                                         std::size_t most) {
  std::vector<FoundLibrary> found;
  const auto consider = [&](const fs::path& path, FoundBy by, const std::string& entry) {
    if (found.size() < most && file(path)) found.push_back({path, by, entry});
  };
  const auto look_in = [&](const Strings& directories, FoundBy by) {
    for (const auto& entry : directories) consider(fs::path(entry.empty() ? "." : entry) / name, by, entry);
  };
  if (contains(name, "/")) {
    consider(name, FoundBy::path, "");
    return found;
  }
  if (own.runpath.empty()) look_in(own.rpath, FoundBy::rpath);
  look_in(split(replace_all(library_path, ";", ":"), ':'), FoundBy::library_path);
  look_in(own.runpath, FoundBy::runpath);
  if (found.size() == most) return found;
  for (const auto& path : look_up_in_cache(cache_.bytes(), name)) consider(path, FoundBy::cache, path);
  look_in({default_directories.begin(), default_directories.end()}, FoundBy::default_directory);
  return found;
}

Strings Loader::damaged() const {
  Strings paths;
  for (const auto& [path, opened] : files_) {
    if (opened.state() == ElfState::damaged) add_once(paths, real_path(path));
  }
  return paths;
}

Strings preloaded_libraries(const Environment& env) {
  const auto all = text("{}:{}", value_of(env, "LD_PRELOAD"), read_attribute("/etc/ld.so.preload"));
  return split_list(replace_all(replace_all(all, " ", ":"), "\n", ":"), ':');
}

std::vector<FoundLibrary> find_library(const std::string& soname, const Environment& env, const fs::path& requester) {
  Loader loader;
  std::vector<FoundLibrary> found;
  for (const auto& entry : preloaded_libraries(env)) {
    if (loader.file(entry).soname() == soname) found.push_back({entry, FoundBy::preload, entry});
  }
  append(found, loader.search(soname, value_of(env, "LD_LIBRARY_PATH"),
                              OwnPaths::of(loader.file(requester), requester, {}), SIZE_MAX));
  return found;
}

}  // namespace gpulaunch::libraries
