#include "launcher/watch/node_facts.hpp"

#include <sys/resource.h>
#include <sys/statvfs.h>

#include "launcher/base/ranges.hpp"
#include "launcher/diagnosis/ranks.hpp"

namespace gpulaunch {
namespace {

constexpr double mebibyte = 1U << 20U;
// Containers get 64 MiB unless they ask for more.
constexpr double small_shm_bytes = 256 * mebibyte;
constexpr std::size_t largest_library = 64U << 20U;

// Of the line that starts so.
std::optional<std::int64_t> number_after(const fs::path& file, std::string_view label) {
  for (const auto& line : split(read_file(file).value_or(""), '\n')) {
    if (line.starts_with(label)) return parse_integer(split_list(line.substr(label.size()) + " x", ' ').front());
  }
  return std::nullopt;
}

struct Space {
  double size = 0;
  double free = 0;
  bool lacks_inodes = false;

  [[nodiscard]] bool is_full() const {
    return size > 0 && (lacks_inodes || free <= std::min(size / 50, 64 * mebibyte));
  }
  [[nodiscard]] std::string describe(const std::string& mount, const std::string& host) const {
    return text("{} on {} has {}, with {} free", mount, host, describe_bytes(size),
                lacks_inodes ? "no inode" : describe_bytes(free));
  }
};

// Empty for one that cannot be written.
Space space_of(const std::string& mount) {
  struct statvfs found{};
  if (::statvfs(mount.c_str(), &found) != 0 || (found.f_flag & ST_RDONLY) != 0) return {};
  const auto block = static_cast<double>(found.f_frsize);
  return {block * static_cast<double>(found.f_blocks), block * static_cast<double>(found.f_bavail),
          found.f_files > 0 && found.f_favail == 0};
}

std::optional<std::string> find_full_disks(const std::string& host) {
  Strings full;
  for (const auto& line : split(read_file("/proc/self/mounts").value_or(""), '\n')) {
    const auto fields = split(line, ' ');
    // Looking at an automount would mount it.
    if (fields.size() < 3 || fields[2] == "autofs" || fields[1].starts_with("/proc/") || fields[1].starts_with("/sys/"))
      continue;
    const auto mount = replace_all(fields[1], "\\040", " ");
    if (const auto space = space_of(mount); space.is_full()) add_once(full, space.describe(mount, host));
  }
  return full.empty() ? std::nullopt : std::optional(abbreviate(full, 3));
}

// The tightest of this process's control group and those above it, in either version.
std::string describe_memory_limit() {
  const auto total = static_cast<double>(number_after("/proc/meminfo", "MemTotal:").value_or(0)) * 1024;
  auto described = text("the host has {}", describe_bytes(total));
  double tightest = total;
  for (const auto& line : split(read_file("/proc/self/cgroup").value_or(""), '\n')) {
    const auto fields = split(line, ':');
    if (fields.size() != 3 || !(fields[1].empty() || fields[1] == "memory")) continue;
    const bool is_unified = fields[1].empty();
    for (auto group = fs::path(fields[2]).relative_path();; group = group.parent_path()) {
      const auto directory = fs::path("/sys/fs/cgroup") / fields[1] / group;
      const auto limit =
          parse_number(read_attribute(directory / (is_unified ? "memory.max" : "memory.limit_in_bytes")));
      const auto peak =
          parse_number(read_attribute(directory / (is_unified ? "memory.peak" : "memory.max_usage_in_bytes")));
      if (limit && *limit < tightest) {
        tightest = *limit;
        described = text("the job's limit is {}{}", describe_bytes(*limit),
                         peak ? text(", and its peak was {}", describe_bytes(*peak)) : "");
      }
      if (group.empty()) break;
    }
  }
  return described;
}

std::optional<std::string> find_memory_kills(const FactQuery& query) {
  const auto kills = count_oom_kills() - query.oom_kills_before;
  if (kills <= 0) return std::nullopt;
  rusage ended{};
  ::getrusage(RUSAGE_CHILDREN, &ended);
  return text("{} on {} during this attempt; {}; the largest of the job's processes that ended had {}",
              counted(kills, "out-of-memory kill"), query.host, describe_memory_limit(),
              describe_bytes(static_cast<double>(ended.ru_maxrss) * 1024));
}

// The loader says: PATH: version `NAME' not found
std::optional<std::string> find_old_library(const FactQuery& query) {
  constexpr std::string_view marker = ": version `";
  const auto& errors = query.errors;
  const auto end = errors.rfind(marker);
  if (end == std::string::npos || end == 0) return std::nullopt;
  const auto start = errors.find_last_of(" \n", end - 1) + 1;
  const fs::path loaded = errors.substr(start, end - start);
  const auto rest = errors.substr(end + marker.size(), 100);
  const auto version = rest.substr(0, rest.find('\''));
  auto directories = split_list(value_of(query.env, "LD_LIBRARY_PATH"), ':');
  append(directories, {value_of(query.env, "CONDA_PREFIX") + "/lib", "/usr/local/lib64", "/usr/lib64",
                       "/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu"});
  const auto has_version = [&](const std::string& directory) {
    return contains(read_file(directory / loaded.filename(), largest_library).value_or(""), version + '\0');
  };
  const auto newer = std::ranges::find_if(directories, has_version);
  return text("{} lacks {}; {}", loaded.string(), version,
              newer == directories.end() ? "no newer copy was found"
                                         : text("{} has it", (*newer / loaded.filename()).string()));
}

std::optional<std::string> only_if(bool holds, std::string words) {
  return holds ? std::optional(std::move(words)) : std::nullopt;
}

}  // namespace

std::int64_t count_oom_kills() { return number_after("/proc/vmstat", "oom_kill ").value_or(0); }

std::optional<std::string> look_for(Fact fact, const FactQuery& query) {
  const auto counts =
      text("{} has {} and {}", query.host, counted(query.workers, "worker"), counted(query.gpus, "GPU"));
  switch (fact) {
    case Fact::several_workers:
      return only_if(query.world_size > 1, text("the job has {} workers", query.world_size));
    case Fact::too_few_gpus:
      return only_if(query.gpus > 0 && query.workers > query.gpus, counts);
    case Fact::gpu_for_each_worker:
      return only_if(query.workers <= query.gpus, counts);
    case Fact::shm_short: {
      const auto shm = space_of("/dev/shm");
      return only_if(shm.size > 0 && (shm.size <= small_shm_bytes || shm.is_full()),
                     shm.describe("/dev/shm", query.host));
    }
    case Fact::disk_full:
      return find_full_disks(query.host);
    case Fact::out_of_memory:
      return find_memory_kills(query);
    case Fact::signal_passed_on:
      return only_if(!query.passed_signal.empty(), text("{} received {}", query.host, query.passed_signal));
    case Fact::library_too_old:
      return find_old_library(query);
    case Fact::blank_argument:
      break;
  }
  const auto& last = query.command.back();
  return only_if(!last.empty() && trim(last).empty(), text("the script's last argument is '{}'", last));
}

}  // namespace gpulaunch
