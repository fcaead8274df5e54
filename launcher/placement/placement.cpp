#include "launcher/placement/placement.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"

namespace gpulaunch {
namespace {

constexpr int static_port = 29500;
constexpr int c10d_port = 29400;
constexpr int max_local_nodes = 256;
constexpr const char* loopback = "127.0.0.1";

// A sign that the nodes were meant to be other machines, where quietly running them all here would waste a night.
std::optional<std::string> sign_of_a_cluster(const Surroundings& here) {
  if (here.env.contains("KUBERNETES_SERVICE_HOST")) return "this is a Kubernetes pod";
  if (here.is_init) return "this is a container's first process";
  const auto master = value_of(here.env, "MASTER_ADDR");
  if (!master.empty() && !is_loopback_host(master) && master != here.host && !has(here.own_addresses, master)) {
    return text("MASTER_ADDR names another host, {}", master);
  }
  for (const auto* count :
       {"SLURM_JOB_NUM_NODES", "SLURM_NNODES", "PBS_NUM_NODES", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}) {
    if (parse_integer(value_of(here.env, count)) > 1) return text("{} is {}", count, value_of(here.env, count));
  }
  if (here.env.contains("PBS_NODEFILE") && !here.env.contains("PBS_NUM_NODES")) return "PBS_NODEFILE is set";
  const auto lsf_hosts = split_list(value_of(here.env, "LSB_HOSTS"), ' ');
  if (std::set(lsf_hosts.begin(), lsf_hosts.end()).size() > 1 ||
      split_list(value_of(here.env, "LSB_MCPU_HOSTS"), ' ').size() > 2) {
    return "LSF gave this job several hosts";
  }
  return std::nullopt;
}

Placement on_this_machine(const RendezvousSettings& settings, const Surroundings& here) {
  Placement placement{
      .local_nodes = settings.nodes.max, .one_machine = true, .nodes = settings.nodes, .host = loopback};
  // Under c10d, torchrun's MASTER_PORT is not the endpoint's, and several jobs may name the same endpoint.
  const auto port = settings.endpoint ? settings.endpoint->port : settings.master_port;
  if (port && !settings.c10d && !settings.standalone) {
    const auto host = settings.endpoint ? settings.endpoint->host : settings.master_addr.value_or("");
    if (is_loopback_address(host)) placement.host = host;
    placement.port = *port;
    placement.port_is_promised = *port != 0;
  }
  const bool anonymous = settings.standalone || (!settings.c10d && !settings.endpoint && !settings.master_port);
  const bool keeps_name = settings.get_nodes && settings.run_id;
  placement.run_id = anonymous && !keeps_name ? "" : settings.run_id.value_or("none");
  if (placement.run_id.empty()) placement.run_id = here.fresh_id;
  return placement;
}

Placement start_all_here(const Settings& all, const Surroundings& here) {
  const auto& settings = all.rendezvous;
  if (const auto sign = settings.local ? std::nullopt : sign_of_a_cluster(here)) {
    throw UsageError(
        text("--nodes {} has no endpoint, and {}. Give every node --rdzv-endpoint HOST:PORT, or add --local "
             "to run them all on this machine",
             settings.nodes.max, *sign));
  }
  if (settings.nodes.max > max_local_nodes)
    throw UsageError(text("at most {} nodes can run on one machine", max_local_nodes));
  if (all.workers.exec)
    throw UsageError("--exec makes this process one node's entrypoint, so it cannot start several nodes");
  return on_this_machine(settings, here);
}

std::optional<int> scheduler_index(const Environment& env) {
  for (const auto* name : {"SLURM_PROCID", "JOB_COMPLETION_INDEX", "OMPI_COMM_WORLD_RANK", "PMI_RANK"}) {
    if (const auto index = parse_integer(value_of(env, name))) return static_cast<int>(*index);
  }
  return std::nullopt;
}

// srun gathers the output of a step's tasks.
std::string console_of(const Surroundings& here) {
  const bool gathered = parse_integer(value_of(here.env, "SLURM_STEP_NUM_TASKS")) > 1;
  return gathered ? text("srun {}.{}", value_of(here.env, "SLURM_JOB_ID"), value_of(here.env, "SLURM_STEP_ID"))
                  : here.stderr_id;
}

Placement join_others(const RendezvousSettings& settings, const Surroundings& here) {
  Placement placement{.nodes = settings.nodes,
                      .node_rank = settings.node_rank,
                      .run_id = settings.run_id.value_or(""),
                      .scheduler_index = scheduler_index(here.env),
                      .console = console_of(here)};
  if (placement.run_id.empty()) placement.run_id = "none";
  if (settings.endpoint) {
    placement.host = settings.endpoint->host;
    placement.port = settings.endpoint->port.value_or(c10d_port);
  } else {
    placement.host = settings.master_addr.value_or(loopback);
    placement.port = settings.master_port.value_or(settings.c10d ? c10d_port : static_port);
  }
  if (placement.port == 0) throw UsageError("with several nodes the port cannot be 0: the others would not know it");

  const bool ranks_are_optional = settings.c10d || ((settings.endpoint || settings.get_nodes) && !settings.node_rank);
  if (ranks_are_optional) {
    placement.hosting = Hosting::if_address_is_ours;
    if (settings.is_host) placement.hosting = *settings.is_host ? Hosting::always : Hosting::leave_to_others;
    if (settings.node_rank >= settings.nodes.max) placement.node_rank.reset();
    placement.rank_may_repeat = placement.node_rank == 0;
  } else {
    placement.node_rank = settings.node_rank.value_or(0);
    if (*placement.node_rank >= settings.nodes.max) {
      throw UsageError(text("--node-rank {} is outside 0 to {}", *placement.node_rank, settings.nodes.max - 1));
    }
    placement.hosting = placement.node_rank == 0 ? Hosting::always : Hosting::leave_to_others;
    // torchrun's static rendezvous always waits for the maximum.
    if (!settings.get_nodes) placement.nodes.min = settings.nodes.max;
  }
  placement.port_is_promised = !settings.c10d;
  return placement;
}

}  // namespace

Placement place(const Settings& settings, const Surroundings& here) {
  const auto& rendezvous = settings.rendezvous;
  if (settings.mode == Mode::env) return {.host = loopback, .hosting = Hosting::leave_to_others};
  if (rendezvous.standalone && rendezvous.nodes.min > 1) {
    throw UsageError(text("--standalone is one node, but the node count is {}", rendezvous.nodes.min));
  }
  if (rendezvous.standalone || rendezvous.nodes.max == 1) {
    auto alone = rendezvous;
    alone.nodes = {};
    return on_this_machine(alone, here);
  }
  const bool has_endpoint = rendezvous.endpoint || rendezvous.master_addr || rendezvous.node_rank;
  if (rendezvous.local && !rendezvous.get_nodes)
    throw UsageError("--local goes with --nodes; with --nnodes this process is one node");
  return rendezvous.get_nodes && (rendezvous.local || !has_endpoint) ? start_all_here(settings, here)
                                                                     : join_others(rendezvous, here);
}

}  // namespace gpulaunch
