#include "launcher/node/sizing.hpp"

#include <set>

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"

namespace gpulaunch {
namespace {

int count_workers(const WorkerSettings& settings, int gpus, int cpus) {
  switch (settings.per) {
    case WorkersPer::number:
      return settings.count;
    case WorkersPer::cpu:
      return cpus;
    case WorkersPer::gpu_or_cpu:
      return gpus > 0 ? gpus : cpus;
    case WorkersPer::gpu:
    case WorkersPer::gpu_if_any:
      break;
  }
  return std::max(gpus, 1);
}

// A task that sees fewer GPUs than its step has here, or too few to share, is taken to have its own.
bool seems_bound(const Placement& placement, int gpus) {
  return gpus > 0 && gpus < std::max(placement.task.count, placement.allocation.value_or(Allocation()).gpus_in_step);
}

GpuShare choose_share(const WorkerSettings& settings, const Placement& placement, LocalNode local,
                      const Resources& resources) {
  const int gpus = static_cast<int>(resources.gpus.size());
  auto views = resources.views;
  if (placement.task.count == 1 || (views.empty() && seems_bound(placement, gpus)))
    return share_among_nodes(gpus, local);
  if (views.empty()) views.assign(placement.task.count, collect(resources.gpus, &SeenGpu::id));
  const auto workers =
      size_depends_on_gpus(settings) ? std::nullopt : std::optional(count_workers(settings, 0, resources.cpus));
  return share_among_tasks(views, placement.task.index, workers, settings.exec);
}

Findings judge_sharing(const Placement& placement, const Resources& resources, const GpuShare& share) {
  const int tasks = placement.task.count;
  if (tasks == 1 || resources.gpus.empty()) return {};
  constexpr const char* cure = "start one task on each node, as with srun --ntasks-per-node=1";
  if (resources.views.empty()) {
    return {{"launcher.gpus_guessed", Severity::warning,
             text("this host's {} tasks could not tell each other which GPUs they see, so this one takes {} of its {}",
                  tasks, share.own.size(), resources.gpus.size()),
             cure}};
  }
  if (share.other_users == 0) return {};
  return {{"launcher.gpus_shared", Severity::warning,
           text("this host's {} tasks have too few GPUs, so several workers use the same one", tasks), cure}};
}

// Where the user chose the size, so it is no alarm.
Findings name_unused_gpus(const Placement& placement, const Resources& resources, const NodeSize& size) {
  auto idle = size.share.unclaimed;
  const auto& own = size.share.own;
  if (placement.allocation && std::ssize(own) > size.workers && (!resources.is_jax || size.local_world_size > 1))
    idle.insert(idle.begin(), own.begin() + size.workers, own.end());
  if (idle.empty()) return {};
  const auto names = collect(idle, [&](int place) { return resources.gpus[place].selector; });
  return {{"launcher.gpus_idle", Severity::note,
           text("no worker is started for GPU{} {} of the {} here{}", idle.size() == 1 ? "" : "s", abbreviate(names),
                resources.gpus.size(),
                placement.local_nodes > 1 ? text(", which {} nodes share equally", placement.local_nodes) : "")}};
}

Findings compare_with_allocation(const WorkerSettings& settings, const Placement& placement,
                                 const Resources& resources) {
  if (!placement.allocation || (placement.task.count > 1 && resources.views.empty())) return {};
  std::set<std::string> seen;
  for (const auto& gpu : resources.gpus) seen.insert(gpu.id);
  for (const auto& view : resources.views) seen.insert(view.begin(), view.end());
  const auto& [allocated, in_step] = *placement.allocation;
  if (allocated > 0 && std::ssize(seen) > allocated && size_depends_on_gpus(settings)) {
    return {{"launcher.gpus_unallocated", Severity::warning,
             text("the job sees and uses {} GPUs on this node, where Slurm allocated {}", seen.size(), allocated),
             "leave CUDA_VISIBLE_DEVICES to Slurm, and leave out --gpu-bind=none"}};
  }
  if (std::ssize(seen) >= allocated) return {};
  Finding finding{
      "launcher.gpus_idle", Severity::note,
      text("the job sees {} of the {} that Slurm allocated on this node", seen.size(), counted(allocated, "GPU"))};
  if (!size_depends_on_gpus(settings)) return {finding};
  if (in_step < allocated) {
    finding.fix =
        "Slurm gave the step no more. Allocate with --gpus-per-node, and start gpulaunch outside any other step";
  } else if (std::ssize(resources.gpus) < resources.listed_gpus) {
    finding.fix = "CUDA_VISIBLE_DEVICES lists more than CUDA finds. In a container, pass the GPUs through";
  }
  if (!finding.fix.empty()) finding.severity = Severity::warning;
  return {finding};
}

}  // namespace

bool size_depends_on_gpus(const WorkerSettings& settings) {
  return settings.per != WorkersPer::number && settings.per != WorkersPer::cpu;
}

NodeSize size_node(const WorkerSettings& settings, const Placement& placement, LocalNode local,
                   const Resources& resources) {
  NodeSize size;
  const auto& share = size.share = choose_share(settings, placement, local, resources);
  size.workers = count_workers(settings, static_cast<int>(share.own.size()), resources.cpus);
  // Tasks that count as one node may have unequal shares.
  const bool follows_gpus = share.neighbours.count > 1 && !share.own.empty() && size_depends_on_gpus(settings);
  size.first_local_rank = follows_gpus ? share.first_gpu : size.workers * share.neighbours.index;
  size.local_world_size =
      follows_gpus ? static_cast<int>(resources.gpus.size()) : size.workers * share.neighbours.count;
  size.findings = judge_sharing(placement, resources, share);
  if (placement.allocation || size_depends_on_gpus(settings))
    append(size.findings, name_unused_gpus(placement, resources, size));
  if (local.index == 0 && placement.task.index == 0)
    append(size.findings, compare_with_allocation(settings, placement, resources));
  return size;
}

Findings judge_worker_count(const NodeSize& size) {
  const auto gpus = std::ssize(size.share.own);
  if (gpus == 0 || size.workers <= gpus || find_by(size.findings, &Finding::id, "launcher.gpus_shared") != nullptr)
    return {};
  return {{"launcher.too_few_gpus", Severity::warning,
           text("this node has {} and {}", counted(size.workers, "worker"), counted(gpus, "GPU")),
           "lower --nproc-per-node, unless the workers share GPUs on purpose. NCCL allows only one rank on a GPU"}};
}

void check_workers_fit(const WorkerSettings& settings, int workers, int gpus, const Environment& env) {
  if (settings.per == WorkersPer::gpu && gpus == 0) {
    throw LaunchError(exit_status::check_failed, "--nproc-per-node is gpu, and CUDA finds no GPU");
  }
  const auto variable = visible_devices_variable(env);
  const auto visible = lookup(env, variable);
  if (settings.virtual_local_rank && visible && std::ranges::count(*visible, ',') + 1 < workers) {
    throw UsageError(
        text("--virtual-local-rank needs a GPU for each of {} workers, and {} is '{}'", workers, variable, *visible));
  }
}

}  // namespace gpulaunch
