#include "launcher/base/files.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <random>
#include <system_error>

#include "launcher/base/fd.hpp"
#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

std::string random_suffix() { return text("{:08x}", std::random_device()()); }

Fd open_to_write(const fs::path& path, int flags) {
  return Fd(
      checked(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666), "cannot open " + path.string()));
}

void write_content(const Fd& file, std::string_view content) {
  if (const int error = write_all(file.get(), content); error != 0)
    throw std::system_error(error, std::generic_category(), "cannot write a file");
}

void write_and_rename(const fs::path& path, std::string_view content) {
  const fs::path draft = path.string() + "." + random_suffix();
  try {
    const auto file = open_to_write(draft, O_EXCL);
    if (struct stat old{}; ::stat(path.c_str(), &old) == 0) {
      std::ignore = ::fchown(file.get(), old.st_uid, old.st_gid);
      ::fchmod(file.get(), old.st_mode & ALLPERMS);
    }
    write_content(file, content);
    fs::rename(draft, path);
  } catch (const std::system_error&) {
    ::unlink(draft.c_str());
    throw;
  }
}

}  // namespace

std::optional<std::string> read_file(const fs::path& path, std::size_t limit) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return std::nullopt;
  std::string content;
  std::array<char, 8192> chunk{};
  while (content.size() < limit) {
    const auto wanted = std::min(chunk.size(), limit - content.size());
    const auto got = TEMP_FAILURE_RETRY(::read(file.get(), chunk.data(), wanted));
    if (got < 0) return std::nullopt;
    if (got == 0) break;
    content.append(chunk.data(), got);
  }
  return content;
}

std::string read_attribute(const fs::path& path) { return std::string(trim(read_file(path).value_or(""))); }

void replace_file(const fs::path& path, std::string_view content) {
  std::error_code ignored;
  // Renaming over /dev/stdout, a pipe or a link would replace it instead of writing to it.
  if (const auto status = fs::symlink_status(path, ignored); fs::exists(status) && !fs::is_regular_file(status)) {
    write_content(open_to_write(path, is_plain_file(path) ? O_TRUNC : O_APPEND), content);
    return;
  }
  try {
    write_and_rename(path, content);
  } catch (const std::system_error& error) {
    // The directory may be closed to us, the file a mount of its own, or its name too long for the draft's suffix.
    if (!has(std::array{EACCES, EPERM, EROFS, EBUSY, ENAMETOOLONG}, error.code().value())) throw;
    write_content(open_to_write(path, O_TRUNC), content);
  }
}

Strings list_directory(const fs::path& directory) {
  Strings names;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  std::ranges::sort(names, natural_less);
  return names;
}

bool path_exists(const fs::path& path) { return ::access(path.c_str(), F_OK) == 0; }

fs::path real_path(const fs::path& path) {
  std::error_code ignored;
  return fs::canonical(path, ignored);
}

bool is_plain_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && !path.string().starts_with("/dev/");
}

bool is_executable(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && ::access(path.c_str(), X_OK) == 0;
}

std::optional<fs::path> find_on_path(const std::string& name, const Environment& env) {
  for (const auto& directory : split(lookup(env, "PATH").value_or("/bin:/usr/bin"), ':')) {
    if (auto candidate = fs::path(directory.empty() ? "." : directory) / name; is_executable(candidate)) {
      return candidate;
    }
  }
  return std::nullopt;
}

fs::path make_unique_directory(const fs::path& parent, const std::string& prefix) {
  while (true) {
    auto path = parent / (prefix + random_suffix());
    if (::mkdir(path.c_str(), 0700) == 0) return path;
    if (errno != EEXIST) throw std::system_error(errno, std::generic_category(), parent.string());
  }
}

std::vector<fs::path> temporary_parents(const Environment& env) {
  std::vector<fs::path> parents;
  std::error_code ignored;
  for (const auto& parent : {value_of(env, "TMPDIR"), std::string("/tmp"), std::string("/dev/shm")}) {
    if (!parent.empty()) add_once(parents, fs::absolute(parent, ignored));
  }
  return parents;
}

bool is_own_directory(const fs::path& path) {
  struct stat status{};
  return ::lstat(path.c_str(), &status) == 0 && S_ISDIR(status.st_mode) && status.st_uid == ::geteuid();
}

TemporaryPath::TemporaryPath(const Environment& env, const std::string& prefix) : candidates_(temporary_parents(env)) {
  const auto name = prefix + random_suffix();
  for (auto& path : candidates_) path /= name;
}

fs::path TemporaryPath::make() const {
  const auto* made = find_by(candidates_, [](const fs::path& path) { return ::mkdir(path.c_str(), 0700); }, 0);
  return made != nullptr ? *made : fs::path();
}

fs::path TemporaryPath::find() const {
  const auto* found = find_by(candidates_, is_own_directory, true);
  return found != nullptr ? *found : fs::path();
}

void TemporaryPath::remove() const {
  std::error_code ignored;
  if (const auto path = find(); !path.empty()) fs::remove_all(path, ignored);
}

}  // namespace gpulaunch
