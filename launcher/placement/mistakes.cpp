#include "launcher/placement/mistakes.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/placement/schedulers.hpp"

namespace gpulaunch {

void look_for_mistakes(const RendezvousSettings& settings, const Environment& env, const Strings& ignored,
                       Placement& placement) {
  const int nodes = settings.nodes.max;
  const int allocated = number_in(env, "SLURM_JOB_NUM_NODES").value_or(0);
  if (!settings.has_count || settings.get_nodes || nodes == 1 || allocated < 2 || placement.starter != Starter::none)
    return;
  const int tasks = number_in(env, "SLURM_STEP_NUM_TASKS").value_or(0);
  if (tasks == 0) {
    if (placement.node_rank.value_or(0) == 0)
      placement.waiting_hint =
          text("A batch script runs on one node only: start gpulaunch with srun, or give it --nodes {} alone", nodes);
    return;
  }
  const int machines = number_in(env, "SLURM_STEP_NUM_NODES").value_or(allocated);
  // With a loopback endpoint, each machine's tasks make a job of their own.
  if (machines == nodes && tasks > nodes + settings.spares && !is_loopback_host(placement.host) &&
      !has(ignored, extra_tasks_id)) {
    throw UsageError(
        text("this Slurm step has {} tasks, and --nnodes is {}: each task is a launcher, and a node needs "
             "one. Give srun --ntasks-per-node=1, or leave out torchrun's flags. If the tasks run several "
             "jobs, add --ignore {}",
             tasks, nodes, extra_tasks_id));
  }
  if (machines < nodes && tasks < settings.nodes.min) {
    placement.waiting_hint = text("This Slurm step has {} on {}, and --nnodes is {}", counted(tasks, "task"),
                                  counted(machines, "node"), nodes);
  }
  const auto own = number_in(env, "SLURM_NODEID");
  if (tasks == nodes && machines == nodes && own && settings.node_rank && settings.node_rank != own) {
    placement.rank_doubt = text(
        "--node-rank is {} where SLURM_NODEID is {}, so the batch script expanded it too early. "
        "Leave --node-rank and --nnodes out, or quote the command: srun bash -c '...'",
        *settings.node_rank, *own);
  }
}

void check_segments(int segment, NodeCount nodes) {
  for (const int count : {nodes.min, nodes.max}) {
    if (count % segment != 0)
      throw UsageError(text("--segment {} does not divide the job's {}", segment, counted(count, "node")));
  }
}

std::string look_for_a_stray_flag(const Strings& entrypoint) {
  for (const auto& word : entrypoint) {
    const auto name = replace_all(word.substr(0, word.find('=')), "_", "-");
    if (has(std::array{"--nnodes", "--node-rank", "--master-addr", "--master-port", "--rdzv-endpoint"}, name))
      return text("{} stands after the script, so it is the script's and not gpulaunch's", word);
  }
  return "";
}

}  // namespace gpulaunch
