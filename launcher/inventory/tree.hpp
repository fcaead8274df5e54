// The files that describe a machine: the running system's, or a saved copy under --sysroot.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "launcher/base/files.hpp"

namespace gpulaunch {

// What discovery has touched, which is what a snapshot saves.
struct TreeRecord {
  std::set<fs::path> seen;
  std::map<fs::path, std::string> contents;
};

// Paths are absolute, as they are on the machine that the tree describes.
class Tree {
 public:
  // An empty root is the running system.
  explicit Tree(fs::path root = {}, TreeRecord* record = nullptr) : root_(std::move(root)), record_(record) {}

  [[nodiscard]] bool is_live() const { return root_.empty(); }
  // Where the file is on the running system.
  [[nodiscard]] fs::path host_path(const fs::path& path) const {
    return is_live() ? path : root_ / path.relative_path();
  }
  // This tree if it holds the path, and otherwise the running system.
  [[nodiscard]] Tree holder_of(const fs::path& path) const { return is_live() || exists(path) ? *this : Tree(); }

  [[nodiscard]] bool exists(const fs::path& path) const;
  [[nodiscard]] Strings list(const fs::path& directory) const;
  // The paths that match a pattern with wildcards in any of its parts.
  [[nodiscard]] Strings glob(const fs::path& pattern) const;
  [[nodiscard]] std::optional<std::string> read(const fs::path& path, std::size_t limit = 64U << 10U) const;
  // Trimmed; empty when unreadable.
  [[nodiscard]] std::string attribute(const fs::path& path) const;
  // Decimal, or hexadecimal after 0x.
  [[nodiscard]] std::optional<int> number(const fs::path& path) const;
  // With links resolved; empty when the path leads nowhere.
  [[nodiscard]] fs::path resolve(const fs::path& path) const;

  // Says what a snapshot holds in place of this file.
  void save_as(const fs::path& path, const std::string& content) const;
  [[nodiscard]] bool is_recording() const { return record_ != nullptr; }

 private:
  fs::path root_;
  TreeRecord* record_;
};

// Shell wildcards: *, ? and [a-z].
bool matches_pattern(const std::string& pattern, const std::string& name);
bool matches_any(const Strings& patterns, const std::string& name);

// Makes the recorded files of a tree again under `destination`, with relative links. Throws std::system_error.
void write_record(const Tree& tree, const TreeRecord& record, const fs::path& destination);

}  // namespace gpulaunch
