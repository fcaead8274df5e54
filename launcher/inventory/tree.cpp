#include "launcher/inventory/tree.hpp"

#include <fnmatch.h>

#include <algorithm>

namespace gpulaunch {
namespace {

constexpr int most_links_in_a_path = 40;

class Copier {
 public:
  Copier(const Tree& tree, fs::path destination) : tree_(tree), destination_(std::move(destination)) {}

  // Makes the directories and links on the way to a path, and an empty file at its end. Returns the copy.
  fs::path copy(const fs::path& path) { return destination_ / follow(path, most_links_in_a_path).relative_path(); }

 private:
  fs::path follow(const fs::path& path, int links_left) {
    fs::path here = "/";
    for (const auto& part : path.relative_path()) {
      if (part == "." || part.empty()) continue;
      here = part == ".." ? here.parent_path() : step(here / part, links_left);
    }
    return here;
  }

  fs::path step(const fs::path& path, int links_left) {
    const auto original = tree_.host_path(path);
    const auto copy = destination_ / path.relative_path();
    std::error_code ignored;
    const bool copied = fs::exists(fs::symlink_status(copy, ignored));
    if (fs::is_symlink(original, ignored) && links_left > 0) {
      auto target = follow(path.parent_path() / fs::read_symlink(original), links_left - 1);
      if (!copied) fs::create_symlink(target.lexically_relative(path.parent_path()), copy);
      return target;
    }
    if (fs::is_directory(original, ignored)) {
      fs::create_directory(copy);
    } else if (!copied && path_exists(original)) {
      replace_file(copy, "");
    }
    return path;
  }

  const Tree& tree_;
  fs::path destination_;
};

}  // namespace

bool Tree::exists(const fs::path& path) const {
  const bool found = path_exists(host_path(path));
  if (found && record_ != nullptr) record_->seen.insert(path);
  return found;
}

Strings Tree::list(const fs::path& directory) const {
  return exists(directory) ? list_directory(host_path(directory)) : Strings();
}

Strings Tree::glob(const fs::path& pattern) const {
  if (pattern.native().find_first_of("*?[") == std::string::npos) return exists(pattern) ? Strings{pattern} : Strings();
  Strings found;
  for (const fs::path parent : glob(pattern.parent_path())) {
    for (const auto& name : list(parent)) {
      if (matches_pattern(pattern.filename(), name) && exists(parent / name)) found.push_back(parent / name);
    }
  }
  return found;
}

std::optional<std::string> Tree::read(const fs::path& path, std::size_t limit) const {
  auto content = read_file(host_path(path), limit);
  if (content) save_as(path, *content);
  return content;
}

std::string Tree::attribute(const fs::path& path) const { return std::string(trim(read(path).value_or(""))); }

std::optional<int> Tree::number(const fs::path& path) const {
  const auto digits = attribute(path);
  return digits.starts_with("0x") ? parse_integer(digits.substr(2), 16) : parse_integer(digits);
}

fs::path Tree::resolve(const fs::path& path) const {
  if (!exists(path)) return {};
  const auto real = real_path(host_path(path));
  return is_live() ? real : "/" / real.lexically_relative(root_);
}

void Tree::save_as(const fs::path& path, const std::string& content) const {
  if (record_ != nullptr) record_->contents[path] = content;
}

bool matches_pattern(const std::string& pattern, const std::string& name) {
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

bool matches_any(const Strings& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const std::string& pattern) { return matches_pattern(pattern, name); });
}

void write_record(const Tree& tree, const TreeRecord& record, const fs::path& destination) {
  Copier copier(tree, destination);
  for (const auto& path : record.seen) copier.copy(path);
  for (const auto& [path, content] : record.contents) {
    const auto copy = copier.copy(path);
    fs::create_directories(copy.parent_path());
    replace_file(copy, content);
  }
}

}  // namespace gpulaunch
