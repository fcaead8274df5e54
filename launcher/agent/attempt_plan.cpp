#include "launcher/agent/attempt_plan.hpp"

#include "launcher/base/status.hpp"
#include "launcher/inventory/devices.hpp"
#include "launcher/other_launchers/hand_over.hpp"

namespace gpulaunch {
namespace {

// A shell script or a container runtime could take a PYTHONPATH that we made for the user's, and drop its own.
bool takes_hook(const WorkerContext& context, const Watching& watching) {
  const auto& settings = context.settings;
  return settings.watch != WatchLevel::off &&
         (settings.launch != Launch::program || watching.measures_progress ||
          !value_of(context.env, "PYTHONPATH").empty() ||
          fs::path(settings.entrypoint.front()).filename().string().starts_with("python"));
}

fs::path timer_file_of(const WorkerContext& context, const Watching& watching) {
  const auto named = value_of(context.env, timer_file_variable);
  if (named.empty()) return watching.scratch.empty() ? "" : watching.scratch / "timers";
  // The nodes of one machine cannot share a pipe.
  return context.workers_on_machine > context.workers ? text("{}.{}", named, context.place.node_rank) : named;
}

}  // namespace

WorkerContext worker_context(const Node& node, const AttemptSetting& setting) {
  const auto& wiring = setting.wiring;
  // A node on the server's machine may have dialled loopback. Its workers get the address that all the others have.
  const bool has_public =
      is_loopback_address(setting.dialled_address) && has_address(node.inventory().nics, wiring.server_address);
  const auto& server = has_public ? wiring.server_address : setting.dialled_address;
  const auto& rank_zero = wiring.rank_zero_host.empty() ? server : wiring.rank_zero_host;
  return {.settings = node.settings().workers,
          .inventory = node.inventory(),
          .env = node.variables().env(),
          .place = setting.place,
          .workers = node.info().workers,
          .gpus = static_cast<int>(node.size().share.own.size()),
          .workers_on_machine = node.size().local_world_size * setting.nodes_on_machine,
          .first_local_rank = node.size().first_local_rank,
          .local_world_size = node.size().local_world_size,
          .attempt = setting.attempt,
          .store_is_served = wiring.store_is_served,
          .master_addr = wiring.master_host.empty() ? server : wiring.master_host,
          .master_port = wiring.master_port != 0 ? wiring.master_port : setting.server_port,
          .jax_coordinator = wiring.jax_port != 0 ? host_and_port(rank_zero, wiring.jax_port) : "",
          .loopback_only = is_loopback_address(rank_zero),
          .answers_for_slurm = setting.answers_for_slurm};
}

std::vector<message::Surroundings> surroundings_of_workers(const Node& node, const Monitors& monitors, int first_rank) {
  const auto& gpus = node.inventory().gpus;
  std::vector<message::Surroundings> all;
  for (int worker = 0; worker < node.info().workers; ++worker) {
    // Scripts take the GPU of their local rank.
    const auto* gpu = std::ssize(gpus) >= node.info().workers ? &gpus[worker] : nullptr;
    all.push_back({first_rank + worker, gpu != nullptr ? gpu->label() : "",
                   monitors.readings_for(gpu != nullptr ? gpu->uuid : "")});
  }
  return all;
}

Command plan_hand_over(const WorkerContext& context, const fs::path& scratch) {
  const auto& job = context.place;
  const NodePlace place{
      job.nodes,           job.node_rank,       context.workers,     job.first_rank,
      job.world_size,      context.master_addr, context.master_port, value_of(context.env, "CUDA_VISIBLE_DEVICES"),
      scratch / "hostfile"};
  const auto [entrypoint, hosts] = tell_place(context.settings, place);
  if (!hosts.empty() && scratch.empty())
    throw LaunchError(exit_status::internal_error,
                      "deepspeed needs a host file, and no temporary directory is writable");
  if (!hosts.empty()) replace_file(place.host_file, hosts);
  auto command = node_command(context, entrypoint);
  set_place_variables(context.settings, place, entrypoint, command.env);
  return command;
}

AttemptPlan plan_attempt(const WorkerContext& context, const Node& node, const Watching& watching) {
  AttemptPlan plan{.run_id = context.place.run_id,
                   .attempt = context.attempt,
                   .grace = from_seconds(context.settings.grace_seconds),
                   .alone_on_console = context.workers_on_machine == 1,
                   .gpus = context.gpus * context.local_world_size / context.workers,
                   .local_world_size = context.local_world_size};
  plan.watch.measures_progress = watching.measures_progress;
  plan.watch.attempt = context.attempt;
  plan.watch.master_port = context.master_port;
  plan.watch.world_size = context.place.world_size;
  plan.watch.host = node.info().host;
  plan.watch.level = context.settings.watch;
  plan.watch.takes_hook = takes_hook(context, watching);
  plan.watch.has_gpus = context.gpus > 0;
  if (context.gpus > 0)
    plan.watch.gpu_rivals = ((node.size().share.other_users + 1) * context.workers - 1) / context.gpus;
  plan.watch.profiler = watching.checks_were_overruled
                            ? ProfilerTrial{.obstacle = "the job started despite a failed check"}
                            : node.profiler();
  if (!watching.scratch.empty()) plan.watch.directory = watching.scratch / "watch";
  if (context.settings.serves_timers) plan.timer_file = timer_file_of(context, watching);
  for (int local_rank = 0; local_rank < context.workers; ++local_rank) {
    plan.names.push_back({node.info().host, context.settings.role, context.place.first_rank + local_rank,
                          context.first_local_rank + local_rank});
    auto& command = plan.commands.emplace_back(worker_command(context, local_rank));
    if (!node.worker_cpus().empty()) command.cpus = node.worker_cpus()[local_rank];
  }
  return plan;
}

}  // namespace gpulaunch
