#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "launcher/base/environment.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {

namespace fs = std::filesystem;

// At most `limit` bytes; nothing, with errno set, when the file cannot be read.
std::optional<std::string> read_file(const fs::path& path, std::size_t limit = 16U << 20U);
// A one-line sysfs or procfs value, trimmed; empty when unreadable.
std::string read_attribute(const fs::path& path);
// Keeps its mode. Readers never see half a file, unless it can only be written in place. Throws std::system_error.
void replace_file(const fs::path& path, std::string_view content);

// In natural order; empty when the directory cannot be read.
Strings list_directory(const fs::path& directory);
bool path_exists(const fs::path& path);
// With links resolved; empty when the path leads nowhere.
fs::path real_path(const fs::path& path);
// Not a pipe, a terminal or /dev/stdout, whatever that leads to.
bool is_plain_file(const fs::path& path);
bool is_executable(const fs::path& path);
std::optional<fs::path> find_on_path(const std::string& name, const Environment& env);

// Makes PARENT/PREFIXxxxxxxxx with mode 0700. Throws std::system_error.
fs::path make_unique_directory(const fs::path& parent, const std::string& prefix);

// The name of a private temporary directory. It is chosen before a fork, so that whichever process survives can remove
// the directory.
class TemporaryPath {
 public:
  TemporaryPath(const Environment& env, const std::string& prefix);

  // Empty where no temporary directory is writable, as on some read-only roots.
  [[nodiscard]] fs::path make() const;
  // Empty when it has not been made.
  [[nodiscard]] fs::path find() const;
  void remove() const;

 private:
  std::vector<fs::path> candidates_;
};

// TMPDIR, /tmp and /dev/shm. The first that can be written is used.
std::vector<fs::path> temporary_parents(const Environment& env);
bool is_own_directory(const fs::path& path);

}  // namespace gpulaunch
