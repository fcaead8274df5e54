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
// Readers never see half a file. Throws std::system_error.
void replace_file(const fs::path& path, std::string_view content);

// In natural order; empty when the directory cannot be read.
Strings list_directory(const fs::path& directory);
bool path_exists(const fs::path& path);
// With links resolved; empty when the path leads nowhere.
fs::path real_path(const fs::path& path);
bool is_executable(const fs::path& path);
std::optional<fs::path> find_on_path(const std::string& name, const Environment& env);

// Makes PARENT/PREFIXxxxxxxxx with mode 0700. Throws std::system_error.
fs::path make_unique_directory(const fs::path& parent, const std::string& prefix);

// A private directory that is removed with all it holds, unless kept.
class TemporaryDirectory {
 public:
  // The path is empty where no temporary directory is writable, as on some read-only roots.
  TemporaryDirectory(const Environment& env, const std::string& prefix);
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  [[nodiscard]] const fs::path& path() const { return path_; }
  void keep() { kept_ = true; }

 private:
  fs::path path_;
  bool kept_ = false;
};

}  // namespace gpulaunch
