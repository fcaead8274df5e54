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

namespace gpulaunch {
namespace {

std::string random_suffix() { return text("{:08x}", std::random_device()()); }

void write_file(const fs::path& path, std::string_view content, int flags) {
  const Fd file(checked(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | flags, 0666), "open"));
  if (const int error = write_all(file.get(), content); error != 0) {
    throw std::system_error(error, std::generic_category());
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
    write_file(path, content,
               fs::is_regular_file(path, ignored) && !path.string().starts_with("/dev/") ? O_TRUNC : O_APPEND);
    return;
  }
  const fs::path draft = path.string() + "." + random_suffix();
  try {
    write_file(draft, content, O_EXCL);
    fs::rename(draft, path);
  } catch (const std::system_error&) {
    fs::remove(draft, ignored);
    throw;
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

TemporaryDirectory::TemporaryDirectory(const Environment& env, const std::string& prefix) {
  for (const auto& parent : {value_of(env, "TMPDIR"), std::string("/tmp"), std::string("/dev/shm")}) {
    if (parent.empty()) continue;
    try {
      path_ = make_unique_directory(fs::absolute(parent), prefix);
      return;
    } catch (const std::system_error&) {
      continue;
    }
  }
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  if (!kept_ && !path_.empty()) fs::remove_all(path_, ignored);
}

}  // namespace gpulaunch
