#include "plugins/libs/profiler_trial.hpp"

#include <sys/statvfs.h>

#include "launcher/sdk/machine.hpp"
#include "plugins/libs/nccl.hpp"

namespace gpulaunch {
namespace {

using libraries::nccl_release;

// The plugin's cost has been measured on these. 2.27 has the interface, and timing can end its proxy thread (NCCL issue
// 2039). On 2.31 it slows small collectives by up to 13% (issue 2355). After a broadcast, 2.32.3 gives each kernel an
// earlier one's times (pull request 2368).
constexpr auto tested_releases = std::to_array<std::pair<int, int>>({{nccl_release(2, 28, 0), nccl_release(2, 31, 0)}});
constexpr int first_release_with_times = nccl_release(2, 27, 0);
// To time kernels, NCCL gives each communicator a pool in /dev/shm, and crashes when there is no room for it.
constexpr std::uint64_t pool_bytes = 48U << 20U;
constexpr int fewest_communicators = 2;
// NCCL's thread spins while it waits for a kernel's times.
constexpr double fewest_cpus = 3;

bool has_profiler_symbol(const fs::path& library) {
  const libraries::ElfFile file(library);
  return std::ranges::any_of(file.defined_symbols(), [](auto name) { return name.starts_with("ncclProfiler_v"); });
}

// NCCL loads one. Without a name it tries its default, and then the network plugin's library.
std::string find_other_profiler(const Request& request, const std::string& nccl) {
  const auto& inventory = request.inventory;
  if (const auto named = user_setting("NCCL_PROFILER_PLUGIN", request.env, inventory))
    return "NCCL_PROFILER_PLUGIN is " + named->value;
  if (has(inventory.script.variables, "NCCL_PROFILER_PLUGIN")) return "the script sets NCCL_PROFILER_PLUGIN";
  Strings candidates{"libnccl-profiler.so", "libnccl-net.so"};
  const auto networks = user_setting("NCCL_NET_PLUGIN", request.env, inventory).value_or(UserSetting());
  for (const auto& name : split_list(networks.value, ',')) append(candidates, {name, text("libnccl-net-{}.so", name)});
  for (const auto& name : candidates) {
    const auto copies = libraries::find_library(name, request.env, nccl);
    if (!copies.empty() && has_profiler_symbol(copies.front().path))
      return copies.front().path.string() + " is another profiler";
  }
  return "";
}

bool can_load_from(const std::string& directory) {
  constexpr std::size_t longest_for_nccl = 200;
  struct statvfs mount{};
  return directory.starts_with('/') && directory.size() < longest_for_nccl &&
         ::statvfs(directory.c_str(), &mount) == 0 && (mount.f_flag & ST_NOEXEC) == 0;
}

}  // namespace

std::string obstacle_to_profiler(const ProfilerSetting& setting) {
  const auto release = libraries::nccl_release_text(setting.nccl_version);
  if (!setting.other_profiler.empty()) return setting.other_profiler;
  if (setting.nccl_version < first_release_with_times) return text("NCCL {} cannot time its kernels", release);
  if (setting.most_communicators < fewest_communicators) return "/dev/shm is too small";
  if (setting.level == WatchLevel::full) return "";
  const auto covers = [&](auto range) {
    return setting.nccl_version >= range.first && setting.nccl_version < range.second;
  };
  if (std::ranges::none_of(tested_releases, covers))
    return text("it is not known to be safe with NCCL {}; --watch full loads it anyway", release);
  if (setting.cpus_for_each_worker < fewest_cpus)
    return text("each worker has fewer than {:g} CPUs; --watch full loads it anyway", fewest_cpus);
  return "";
}

ProfiledCollective::ProfiledCollective(const Request& request, const std::string& nccl) {
  const int workers = std::max(request.job.workers_on_machine, 1);
  // Half is left to the data loaders.
  const auto pools = request.inventory.limits.free_shm_bytes.value_or(UINT64_MAX) / 2 / pool_bytes / workers;
  trial_.nccl_version = libraries::read_nccl_release({nccl});
  trial_.most_communicators = static_cast<int>(std::min<std::uint64_t>(pools, INT32_MAX));
  trial_.obstacle = obstacle_to_profiler({request.job.watch, trial_.nccl_version, find_other_profiler(request, nccl),
                                          trial_.most_communicators, usable_cpus() / workers});
  if (trial_.obstacle.empty() && !can_load_from(request.scratch))
    trial_.obstacle = "no library can be loaded from the temporary directory";
  if (!trial_.obstacle.empty()) return;
  try {
    trial_.library = install_profiler(request.scratch);
    auto for_all_ranks = trial_;
    for_all_ranks.most_communicators = INT32_MAX;
    ring_.emplace(fs::path(request.scratch) / "trial.ring", for_all_ranks, request.job.watch == WatchLevel::full);
  } catch (const std::system_error& error) {
    trial_ = {.obstacle = error.what()};
  }
}

ProfilerTrial ProfiledCollective::conclude(bool has_passed) {
  if (!ring_) return trial_;
  if (!has_passed) return {.obstacle = "the launch's collective failed with it loaded", .has_failed = true};
  if (ring_->take_calls().calls.empty()) return {.obstacle = "NCCL gave it no times in the launch's collective"};
  return trial_;
}

}  // namespace gpulaunch
