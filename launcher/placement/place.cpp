#include "launcher/placement/place.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/placement/slurm.hpp"
#include "launcher/protocol/messages.hpp"

namespace gpulaunch {
namespace {

constexpr int max_local_nodes = 256;
constexpr const char* loopback = "127.0.0.1";

// A sign that the nodes were meant to be other machines, where quietly running them all here would waste a night.
std::optional<ClusterSign> sign_of_a_cluster(const LaunchContext& here) {
  if (auto sign = sign_of_other_processes(here)) return sign;
  for (const auto* name : {"RAY_ADDRESS", "FQ_RAY_IP"}) {
    if (here.env.contains(name)) return ClusterSign{text("{} is set, but Ray runs a job's command only once", name)};
  }
  if (here.env.contains("KUBERNETES_SERVICE_HOST"))
    return ClusterSign{"this pod is not in an Indexed Job or JobSet with a subdomain, nor in a Kubeflow job"};
  if (here.is_init) return ClusterSign{"this is a container's first process"};
  const auto master = value_of(here.env, "MASTER_ADDR");
  if (!master.empty() && !is_loopback_host(master) && master != here.host && !has(here.own_addresses, master)) {
    return ClusterSign{text("MASTER_ADDR names another host, {}", master)};
  }
  for (const auto* count : {"SLURM_JOB_NUM_NODES", "SLURM_NNODES", "SLURM_HET_SIZE"}) {
    if (number_in(here.env, count) > 1) return ClusterSign{text("{} is {}", count, value_of(here.env, count))};
  }
  return std::nullopt;
}

Placement on_this_machine(const RendezvousSettings& settings, const LaunchContext& here) {
  Placement placement;
  placement.nodes = settings.nodes;
  placement.spares = settings.spares;
  placement.local_nodes = settings.nodes.max + settings.spares;
  placement.one_machine = placement.loopback_only = placement.one_command = true;
  placement.starter_hosts_server = placement.can_lose_a_node();
  placement.host = loopback;
  placement.console = "this machine";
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
  placement.run_id = anonymous && !keeps_name ? "" : settings.run_id.value_or(unnamed_job);
  if (placement.run_id.empty()) placement.run_id = here.fresh_id;
  return placement;
}

Placement start_all_here(const RendezvousSettings& settings, const LaunchContext& here) {
  if (const auto sign = settings.local ? std::nullopt : sign_of_a_cluster(here)) {
    throw UsageError(text(
        "--nodes {} has no endpoint, and {}. Give every node --rdzv-endpoint HOST:PORT, {}or add --local "
        "to run them all on this machine",
        settings.nodes.max, sign->what, sign->cure.empty() || sign->may_be_a_sweep ? "" : text("or {}, ", sign->cure)));
  }
  if (settings.nodes.max + settings.spares > max_local_nodes)
    throw UsageError(text("at most {} nodes can run on one machine", max_local_nodes));
  return on_this_machine(settings, here);
}

std::optional<int> scheduler_index(const Environment& env) {
  for (const auto* name : {"SLURM_PROCID", "JOB_COMPLETION_INDEX", "OMPI_COMM_WORLD_RANK", "PMI_RANK"}) {
    if (const auto index = parse_integer(value_of(env, name))) return static_cast<int>(*index);
  }
  return std::nullopt;
}

// srun gathers the output of a step's tasks.
std::string console_of(const LaunchContext& here) {
  const bool gathered = parse_integer(value_of(here.env, "SLURM_STEP_NUM_TASKS")) > 1;
  return gathered ? text("srun {}.{}", value_of(here.env, "SLURM_JOB_ID"), value_of(here.env, "SLURM_STEP_ID"))
                  : here.stderr_id;
}

Placement join_others(const RendezvousSettings& settings, const LaunchContext& here) {
  Placement placement;
  placement.nodes = settings.nodes;
  placement.spares = settings.spares;
  placement.node_rank = settings.node_rank;
  placement.run_id = settings.run_id.value_or("");
  placement.scheduler_index = scheduler_index(here.env);
  placement.console = console_of(here);
  if (placement.run_id.empty()) placement.run_id = unnamed_job;
  if (settings.endpoint) {
    placement.host = settings.endpoint->host;
    placement.port = settings.endpoint->port.value_or(default_rendezvous_port);
  } else {
    placement.host = settings.master_addr.value_or(loopback);
    placement.port = settings.master_port.value_or(settings.c10d ? default_rendezvous_port : default_master_port);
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
  if (settings.backend) {
    placement.hosting = Hosting::if_first_in_backend;
    placement.host.clear();
  }
  return placement;
}

// --nodes counts machines, and each task is a node of ours.
NodeCount count_gang(const RendezvousSettings& settings, const Gang& gang) {
  if (!gang.tasks) return settings.nodes;
  const int tasks = *gang.tasks;
  const int all_but_spares = std::max(gang.machines - settings.spares, 1);
  const auto [least, most] = settings.has_count ? settings.nodes : NodeCount{all_but_spares, all_but_spares};
  if (least == most && (most == gang.machines || most == tasks)) return {tasks, tasks};
  if (least > gang.machines || tasks % gang.machines != 0) {
    throw UsageError(text("the job needs {}, and was started as {} on {}", counted(least, "node"),
                          counted(tasks, "task"), counted(gang.machines, "machine")));
  }
  const int each = tasks / gang.machines;
  return {least * each, std::min(most, gang.machines) * each};
}

Placement join_gang(RendezvousSettings settings, const Gang& gang, const LaunchContext& here) {
  const bool has_address = settings.has_address();
  const bool is_whole_job = !has_address || !settings.has_count || here.over_ssh;
  if (is_whole_job) settings.nodes = count_gang(settings, gang);
  // The ranks then come from the scheduler too.
  if (!settings.has_count) settings.get_nodes = true;
  Placement placement;
  if (has_address) {
    placement = join_others(settings, here);
  } else {
    placement.nodes = settings.nodes;
    placement.node_rank = settings.node_rank;
    placement.run_id = settings.run_id.value_or(gang.run_id.empty() ? unnamed_job : gang.run_id);
  }
  if (here.starter.server_port != 0) {
    placement.starter_hosts_server = true;
    placement.hosting = Hosting::leave_to_others;
    placement.host = here.starter.server_host;
    placement.port = here.starter.server_port;
  } else if (!has_address) {
    placement.hosting = gang.is_first ? Hosting::always : Hosting::leave_to_others;
    placement.loopback_only = gang.machines == 1;
    placement.host = placement.loopback_only ? loopback : gang.first_host;
    const auto port = settings.master_port > 0 ? settings.master_port : gang.port;
    placement.port_is_promised = port || gang.run_id.empty();
    if (!placement.port_is_promised) placement.other_ports = ports_for(gang.run_id);
    placement.port = placement.port_is_promised ? port.value_or(default_rendezvous_port) : placement.other_ports.back();
    if (!placement.port_is_promised) placement.other_ports.pop_back();
  }
  placement.spares = is_whole_job && gang.tasks ? *gang.tasks - placement.nodes.max : settings.spares;
  placement.scheduler_index = gang.index;
  placement.index_is_rank = gang.index_is_rank;
  placement.console = gang.console.empty() ? console_of(here) : gang.console;
  placement.one_command = is_whole_job && !gang.console.empty();
  placement.task = gang.on_host;
  placement.task_group =
      text("{} {} {} {}", gang.run_id, placement.port, here.host, value_of(here.env, "SLURM_NODEID"));
  placement.counted_by_scheduler = !settings.has_count;
  return placement;
}

std::optional<Gang> find_gang(const RendezvousSettings& settings, const LaunchContext& here) {
  if (const auto& node = here.over_ssh)
    return Gang{node->count, node->count, node->index, node->first_host, node->index == 0, {}, node->run_id, {}, "ssh"};
  const bool is_torchruns = settings.has_address() && settings.has_count && !settings.get_nodes;
  if (is_torchruns || settings.local) return std::nullopt;
  auto gang = slurm_gang(here.env);
  if (!gang) gang = scheduled_gang(settings, here);
  if (!gang || settings.has_count) return gang;
  // Each process has a job of its own where the others could not reach its address, or know its port.
  const auto address = settings.endpoint ? settings.endpoint->host : settings.master_addr.value_or("");
  const bool is_private =
      (is_loopback_host(address) && gang->machines > 1) || (settings.endpoint && settings.endpoint->port == 0);
  return is_private ? std::nullopt : gang;
}

Placement start_elsewhere(Starter starter, const RendezvousSettings& settings, int available,
                          const LaunchContext& here) {
  Placement placement;
  placement.starter = starter;
  const int all_but_spares = std::max(available - settings.spares, 1);
  placement.nodes = settings.has_count ? settings.nodes : NodeCount{all_but_spares, all_but_spares};
  placement.nodes_to_start = std::min(available, placement.nodes.max + settings.spares);
  placement.run_id = here.fresh_id;
  // A login node's firewall may admit only Slurm's own ports.
  const bool is_in_reach = starter == Starter::ssh || here.env.contains("SLURMD_NODENAME");
  placement.starter_hosts_server =
      placement.can_lose_a_node() && is_in_reach && !settings.has_address() && !settings.master_port;
  if (available < placement.nodes.min) {
    throw UsageError(text("the job needs {}, and {} {}. To run them all on this machine, use --local",
                          counted(placement.nodes.min, "node"),
                          starter == Starter::ssh ? "the list of hosts has" : "this Slurm allocation has", available));
  }
  if (starter == Starter::ssh)
    placement.hosts.assign(here.hosts.begin(), here.hosts.begin() + placement.nodes_to_start);
  return placement;
}

Placement run_alone(const RendezvousSettings& settings, const LaunchContext& here) {
  auto alone = settings;
  alone.nodes = {};
  alone.spares = 0;
  auto placement = on_this_machine(alone, here);
  placement.counted_by_scheduler = here.over_ssh && !settings.has_count;
  placement.answers_for_slurm = settings.get_nodes;
  const bool was_meant = settings.has_count || settings.standalone || settings.local || settings.endpoint ||
                         settings.backend || here.over_ssh || here.env.contains("TORCHELASTIC_RUN_ID");
  if (const auto sign = was_meant ? std::nullopt : sign_of_other_processes(here)) {
    placement.findings.push_back(
        {"launcher.runs_alone", sign->may_be_a_sweep ? Severity::note : Severity::warning,
         text("this process runs a job of its own on one machine: {}", sign->what),
         text("for one job, {}. To run alone, add --standalone",
              sign->cure.empty() ? "give every process --nodes N and --rdzv-endpoint HOST:PORT" : sign->cure)});
  }
  return placement;
}

// In a step, or with a count, the user has chosen the size.
Findings name_idle_nodes(const RendezvousSettings& settings, const LaunchContext& here) {
  const auto idle = nodes_left_out(here);
  if (idle.empty() || here.env.contains("TORCHELASTIC_RUN_ID")) return {};
  const int allocated = allocated_nodes(here.env);
  Finding finding{"launcher.nodes_idle", Severity::note,
                  text("this job leaves out {} of the Slurm allocation's {}: {}", idle.size(),
                       counted(allocated, "node"), abbreviate(idle))};
  if (!is_in_slurm_step(here.env) && !settings.has_count && !settings.standalone && !settings.local) {
    finding.severity = Severity::warning;
    finding.fix = text("to use them, add --nodes {}. To run alone, add --standalone", allocated);
  }
  return {finding};
}

std::optional<Allocation> allocation_of(const Placement& placement, const LaunchContext& here, bool is_in_gang) {
  const auto in_step = number_in(here.env, "SLURM_GPUS_ON_NODE");
  if (!in_step && !here.gpus_owed) return is_in_gang && !here.over_ssh ? std::optional(Allocation()) : std::nullopt;
  // The node's other tasks run jobs of their own, or we are a worker of one.
  if ((placement.task.count == 1 && contains(value_of(here.env, "SLURM_GTIDS"), ",")) ||
      here.env.contains("TORCHELASTIC_RUN_ID")) {
    return std::nullopt;
  }
  return Allocation{std::max(here.gpus_owed.value_or(0), in_step.value_or(0)), in_step.value_or(0)};
}

bool is_one_node(const RendezvousSettings& settings, const LaunchContext& here) {
  return settings.standalone || (settings.has_count && settings.nodes.max + settings.spares == 1) ||
         (here.over_ssh && here.over_ssh->count == 1);
}

Placement place_without_gang(const RendezvousSettings& settings, const LaunchContext& here) {
  const bool has_endpoint = settings.has_address() || settings.node_rank;
  const int allocated = allocated_nodes(here.env);
  // Of a step that we started: it has no gang, and must start no other.
  const bool is_only_task = here.gpus_owed.has_value();
  const bool may_start_step =
      allocated > 0 && settings.get_nodes && !has_endpoint && !settings.local && !settings.standalone && !is_only_task;
  if (may_start_step && (!is_one_node(settings, here) || is_outside_allocation(here)))
    return start_elsewhere(Starter::srun, settings, allocated, here);
  const bool names_a_server = settings.endpoint && settings.is_host == false && !settings.local;
  if (names_a_server && !here.over_ssh) return join_others(settings, here);
  if (is_one_node(settings, here) || !settings.has_count || is_only_task) return run_alone(settings, here);
  if (settings.local && !settings.get_nodes)
    throw UsageError("--local goes with --nodes; with --nnodes this process is one node");
  if (!settings.get_nodes || (has_endpoint && !settings.local)) return join_others(settings, here);
  auto placement = start_all_here(settings, here);
  placement.answers_for_slurm = true;
  return placement;
}

}  // namespace

std::vector<int> ports_for(const std::string& run_id) {
  constexpr unsigned lowest = 20000;
  constexpr unsigned range = 9000;
  unsigned hash = 0;
  for (const unsigned char letter : run_id) hash = hash * 131 + letter;
  return collect(std::array{0U, 1U, 2U, 3U},
                 [&](unsigned step) { return static_cast<int>(lowest + (hash % range + step * 2003) % range); });
}

Placement place(Mode mode, const RendezvousSettings& rendezvous, const LaunchContext& here) {
  if (mode == Mode::env) return {.host = loopback, .hosting = Hosting::leave_to_others};
  if (rendezvous.standalone && rendezvous.nodes.min > 1) {
    throw UsageError(text("--standalone is one node, but the node count is {}", rendezvous.nodes.min));
  }
  if (!here.hosts.empty()) return start_elsewhere(Starter::ssh, rendezvous, static_cast<int>(here.hosts.size()), here);
  const auto gang = is_one_node(rendezvous, here) ? std::nullopt : find_gang(rendezvous, here);
  auto placement = gang ? join_gang(rendezvous, *gang, here) : place_without_gang(rendezvous, here);
  if (gang) placement.answers_for_slurm = gang->console.starts_with("srun");
  if (mode != Mode::run) {
    placement.findings.clear();
    return placement;
  }
  placement.allocation = allocation_of(placement, here, gang.has_value());
  const bool knows_its_nodes = placement.one_machine || is_in_slurm_step(here.env);
  if (knows_its_nodes && number_in(here.env, "SLURM_PROCID").value_or(0) == 0)
    append(placement.findings, name_idle_nodes(rendezvous, here));
  return placement;
}

}  // namespace gpulaunch
