#include "launcher/other_launchers/hand_over.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/other_launchers/accelerate.hpp"

namespace gpulaunch {
namespace {

// Such a meeting may be elastic, which ours under --exec is not.
bool has_own_meeting(const LauncherCommand& command) {
  if (command.launcher == OtherLauncher::deepspeed) return command.value("no_ssh").has_value();
  const auto endpoint = command.value("rdzv_endpoint").value_or("");
  return command.value("rdzv_backend").value_or("static") != "static" && !endpoint.empty() &&
         !is_loopback_host(endpoint.substr(0, endpoint.rfind(':')));
}

// Only the totals before and after this node matter to its ranks. DeepSpeed sets CUDA_VISIBLE_DEVICES to the numbers of
// a host's slots, so ours are numbered as the job's GPUs are.
HandOver tell_deepspeed(const LauncherCommand& command, const NodePlace& place) {
  std::set<std::int64_t> gpus;
  for (const auto& device : split_list(place.visible_devices, ',')) {
    const auto number = parse_integer(device).value_or(-1);
    if (number >= 0 && number < max_workers_on_node && std::ssize(gpus) < place.workers) gpus.insert(number);
  }
  const auto own_slots = std::ssize(gpus) == place.workers ? *gpus.rbegin() + 1 : place.workers;
  Strings unused;
  for (int slot = 0; own_slots > place.workers && slot < own_slots; ++slot) {
    if (!gpus.contains(slot)) unused.push_back(std::to_string(slot));
  }
  std::string hosts;
  const auto share_out = [&](int first_node, int nodes, std::int64_t slots) {
    for (int node = 0; node < nodes; ++node)
      hosts += text("node{} slots={}\n", first_node + node, (slots + node) / nodes);
  };
  share_out(0, place.node_rank, place.first_rank);
  share_out(place.node_rank, 1, own_slots);
  share_out(place.node_rank + 1, place.nodes - place.node_rank - 1,
            place.world_size - place.first_rank - place.workers);
  Strings flags{"--hostfile=" + place.host_file, "--no_ssh", text("--node_rank={}", place.node_rank),
                "--master_addr=" + place.master_addr, text("--master_port={}", place.master_port)};
  if (!unused.empty()) flags.push_back(text("--exclude=node{}:{}", place.node_rank, join(unused, ",")));
  return {command.words(flags), hosts};
}

}  // namespace

Strings adapt_to_launcher(const LauncherCommand& command, const OuterJob& job, WorkerSettings& workers,
                          Environment& env) {
  const bool is_accelerate = command.launcher == OtherLauncher::accelerate;
  if (!workers.exec && !is_accelerate) {
    if (command.launcher == OtherLauncher::tune && command.flags.empty()) return {};
    // One of them starts all of a node's workers.
    workers.per = WorkersPer::number;
    workers.count = 1;
    return {};
  }
  if (workers.exec && (job.nodes == 1 || has_own_meeting(command))) return {};
  workers.tells_launcher_its_place = workers.exec;
  if (is_accelerate) return adopt_accelerate(command, job, workers, env);
  const bool is_deepspeed = command.launcher == OtherLauncher::deepspeed;
  const auto count = command.number(is_deepspeed ? "num_gpus" : "nproc_per_node");
  const bool keeps_torchruns_default =
      !is_deepspeed && !command.worker_count() && !workers.count_is_given && !job.asked_for_nodes;
  if (count || keeps_torchruns_default) {
    workers.per = WorkersPer::number;
    workers.count = std::min(count.value_or(1), max_workers_on_node);
  }
  workers.entrypoint = command.without(command.meeting_flags()).words();
  return {};
}

HandOver tell_place(const WorkerSettings& workers, const NodePlace& place) {
  const auto command = workers.tells_launcher_its_place ? recognise_launcher(workers) : std::nullopt;
  if (!command) return {workers.entrypoint};
  if (command->launcher == OtherLauncher::deepspeed) return tell_deepspeed(*command, place);
  if (command->launcher == OtherLauncher::accelerate) {
    // It divides the processes by the machines, and each machine may have its own count.
    return {command->words(
        {text("--num_machines={}", place.nodes), text("--num_processes={}", place.nodes * place.workers),
         text("--machine_rank={}", place.node_rank), "--main_process_ip=" + bracketed_host(place.master_addr),
         text("--main_process_port={}", place.master_port), "--rdzv_backend=static"})};
  }
  // Old releases know only underscores. Without an endpoint, tune would run alone.
  Strings flags{text("--nnodes={}", place.nodes), text("--node_rank={}", place.node_rank), "--rdzv_backend=static",
                "--rdzv_endpoint=" + host_and_port(place.master_addr, place.master_port)};
  if (!command->worker_count()) flags.push_back(text("--nproc_per_node={}", place.workers));
  return {command->words(flags)};
}

void set_place_variables(const WorkerSettings& workers, const NodePlace& place, const Strings& entrypoint,
                         Environment& env) {
  // They described our rendezvous, which is over. A gpulaunch or torchrun that the program starts gets the PET_ ones.
  for (const auto* name :
       {"PET_RDZV_ENDPOINT", "PET_RDZV_BACKEND", "GPULAUNCH_EXEC", "GPULAUNCH_HOSTS", "GPULAUNCH_HOSTFILE"})
    env.erase(name);
  env["NNODES"] = env["PET_NNODES"] = std::to_string(place.nodes);
  env["NODE_RANK"] = env["PET_NODE_RANK"] = std::to_string(place.node_rank);
  env["MASTER_PORT"] = env["PET_MASTER_PORT"] = std::to_string(place.master_port);
  env["MASTER_ADDR"] = place.master_addr;
  env["PET_MASTER_ADDR"] = bracketed_host(place.master_addr);
  // tune runs alone without it. For torchrun it would outrank an address on the command line.
  if (place.nodes > 1 && !mentions_flag(entrypoint, "master_addr") && !mentions_flag(entrypoint, "main_process_ip"))
    env["PET_RDZV_ENDPOINT"] = host_and_port(place.master_addr, place.master_port);
  env["NPROC_PER_NODE"] = std::to_string(place.workers);
  if (workers.per != WorkersPer::gpu_if_any) env["PET_NPROC_PER_NODE"] = env["NPROC_PER_NODE"];
}

}  // namespace gpulaunch
