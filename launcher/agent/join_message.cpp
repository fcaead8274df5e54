#include "launcher/agent/join_message.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/checks/leader.hpp"
#include "launcher/net/seal.hpp"
#include "launcher/protocol/timing.hpp"
#include "launcher/workers/worker_command.hpp"

namespace gpulaunch {
namespace {

Strings digests_of(const Strings& command) {
  auto in_full = command;
  std::error_code ignored;
  if (!command.empty()) in_full.front() = fs::absolute(command.front(), ignored).lexically_normal();
  return {hexadecimal(digest_of(encode_command({command}))), hexadecimal(digest_of(encode_command({in_full})))};
}

// Whoever asks for segments asks us to choose the ranks.
std::optional<int> fixed_rank(const RendezvousSettings& rendezvous, const Placement& placement) {
  return rendezvous.segment > 1 ? std::nullopt : placement.node_rank;
}

Location location_of(const RendezvousSettings& rendezvous, const Placement& placement, const Inventory& inventory) {
  if (!rendezvous.follows_topology) return {};
  return {placement.switches, inventory.gpus.empty() ? "" : inventory.gpus.front().nvlink_domain};
}

}  // namespace

message::Terms terms_of(const RendezvousSettings& rendezvous, const Placement& placement, const Node& node) {
  const auto& settings = node.settings();
  message::Terms terms{.run_id = placement.run_id,
                       .command = settings.workers.exec ? "--exec" : std::string(name_of(settings.job.command)),
                       .min_nodes = placement.nodes.min,
                       .max_nodes = placement.nodes.max,
                       .max_restarts = rendezvous.max_restarts,
                       .join_seconds = rendezvous.join_seconds,
                       .last_call_seconds = rendezvous.last_call_seconds,
                       .server_host = node.info().host,
                       .server_rank = fixed_rank(rendezvous, placement),
                       .spares = placement.spares,
                       .all_were_started = placement.one_command,
                       .hang_seconds = rendezvous.hang_seconds,
                       .release = GPULAUNCH_VERSION,
                       .takes_evidence = settings.workers.watch != WatchLevel::off};
  if (terms.run_id == unnamed_job) terms.host_command = digests_of(settings.workers.entrypoint).front();
  // Segments count machines, and each of a scheduler's tasks is a node of ours.
  if (rendezvous.segment > 1 && settings.job.command == Mode::run)
    terms.segment = rendezvous.segment * placement.task.count;
  // The checks alone need no spares, and are for every node.
  if (terms.command != "run") terms.max_nodes += std::exchange(terms.spares, 0);
  if (terms.max_nodes + terms.spares > 1 && (terms.can_regroup() || rendezvous.node_timeout))
    terms.lease_seconds = rendezvous.node_timeout.value_or(default_lease_seconds);
  return terms;
}

message::Join make_join(const RendezvousSettings& rendezvous, const Placement& placement, Node& node,
                        const NodeRole& role) {
  const auto& workers = node.settings().workers;
  const NodeReport report{
      .facts = node.info().facts.texts(),
      .findings = condense(node.findings()),
      .plugins = collect(node.plugins(), &PluginRunner::name),
      .strict = node.settings().checks.policy.strict,
      .problem = node.problem(),
      .entrypoint = workers.entrypoint.empty() ? "" : fs::path(workers.entrypoint.front()).filename().string(),
      .address = node.info().address,
      .server_address = role.server_address,
      .local_addr = placement.port_is_promised || placement.one_machine ? "" : rendezvous.local_addr,
      .why_no_store = why_no_store(workers, node.inventory(), node.variables().env()),
      .jax = node.inventory().python.jax,
      .audits = node.audits(),
      .gpus = std::max(
          {static_cast<int>(node.size().share.own.size()), node.inventory().driver.state == DriverState::hung ? 1 : 0}),
      .script_steers_nccl = node.inventory().script.steers_nccl()};
  const auto index = rendezvous.segment > 1 && placement.node_rank ? placement.node_rank : placement.scheduler_index;
  return {.terms = terms_of(rendezvous, placement, node),
          .host = node.info().host,
          .role = workers.role,
          .workers = node.info().workers,
          .node_rank = fixed_rank(rendezvous, placement),
          .rank_may_repeat = placement.rank_may_repeat,
          .scheduler_index = placement.one_machine ? role.local.index : index,
          .console = placement.console,
          .hosts_server = role.hosts_server,
          .shares_host = node.size().share.neighbours.count > 1,
          .grace_seconds = workers.grace_seconds,
          .decision_seconds = longest_decision_seconds(node),
          .payload = dump_json(report),
          .command_digests = digests_of(workers.entrypoint),
          .rank_doubt = placement.rank_doubt,
          .wants_overview = role.wants_overview,
          .bad_hosts = role.bad_hosts,
          .location = location_of(rendezvous, placement, node.inventory()),
          .index_is_rank = placement.index_is_rank && rendezvous.segment == 1};
}

}  // namespace gpulaunch
