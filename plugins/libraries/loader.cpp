#include "plugins/libraries/loader.hpp"

#include <array>
#include <cstring>

#include "plugins/libraries/elf.hpp"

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

std::uint32_t number_at(std::string_view bytes, std::size_t offset) {
  std::uint32_t number = 0;
  std::memcpy(&number, bytes.data() + offset, sizeof number);
  return number;
}

std::string_view string_at(std::string_view bytes, std::size_t offset) {
  bytes.remove_prefix(std::min(offset, bytes.size()));
  return bytes.substr(0, bytes.find('\0'));
}

}  // namespace

Strings look_up_in_cache(std::string_view cache, std::string_view soname) {
  // Before glibc 2.32, a table in an older format comes first.
  cache.remove_prefix(std::min(cache.find(cache_magic), cache.size()));
  if (cache.size() < cache_header_size) return {};
  const auto entries = std::min<std::size_t>(number_at(cache, cache_magic.size()),
                                             (cache.size() - cache_header_size) / cache_entry_size);
  Strings paths;
  for (std::size_t i = 0; i < entries; ++i) {
    const auto entry = cache_header_size + i * cache_entry_size;
    if (string_at(cache, number_at(cache, entry + 4)) == soname)
      paths.emplace_back(string_at(cache, number_at(cache, entry + 8)));
  }
  return paths;
}

std::vector<FoundLibrary> find_library(const std::string& soname, const Environment& env, const fs::path& requester) {
  std::vector<FoundLibrary> found;
  const auto consider = [&](const fs::path& path, FoundBy by, const std::string& entry) {
    const auto info = read_dynamic_info(path);
    if (info && (by != FoundBy::preload || info->soname == soname)) found.push_back({path, by, entry});
  };
  const auto search = [&](const std::string& list, FoundBy by) {
    for (const auto& entry : split(list, ':')) {
      const auto origin = requester.parent_path().string();
      const auto directory = replace_all(replace_all(entry, "${ORIGIN}", origin), "$ORIGIN", origin);
      consider(fs::path(directory.empty() ? "." : directory) / soname, by, entry);
    }
  };

  for (const auto& entry : split_list(replace_all(value_of(env, "LD_PRELOAD"), " ", ":"), ':'))
    consider(entry, FoundBy::preload, entry);
  const auto asker = read_dynamic_info(requester).value_or(DynamicInfo());
  if (asker.runpath.empty()) search(asker.rpath, FoundBy::rpath);
  search(value_of(env, "LD_LIBRARY_PATH"), FoundBy::library_path);
  search(asker.runpath, FoundBy::runpath);
  for (const auto& path : look_up_in_cache(read_file("/etc/ld.so.cache").value_or(""), soname))
    consider(path, FoundBy::cache, path);
  for (const auto* directory : default_directories) search(directory, FoundBy::default_directory);
  return found;
}

}  // namespace gpulaunch::libraries
