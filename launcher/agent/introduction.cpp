#include "launcher/agent/introduction.hpp"

#include "launcher/agent/leader.hpp"
#include "launcher/agent/worker_command.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/rendezvous/timing.hpp"

namespace gpulaunch {

message::Terms terms_of(const Settings& settings, const Placement& placement, const std::string& server_host) {
  const auto& rendezvous = settings.rendezvous;
  message::Terms terms{.run_id = placement.run_id,
                       .command = settings.workers.exec ? "--exec" : std::string(name_of(settings.mode)),
                       .min_nodes = placement.nodes.min,
                       .max_nodes = placement.nodes.max,
                       .max_restarts = rendezvous.max_restarts,
                       .join_seconds = rendezvous.join_seconds,
                       .last_call_seconds = rendezvous.last_call_seconds,
                       .server_host = server_host,
                       .server_rank = placement.node_rank,
                       .spares = placement.spares,
                       .all_were_started = placement.one_command,
                       .hang_seconds = rendezvous.hang_seconds};
  // The checks alone need no spares, and are for every node.
  if (terms.command != "run") terms.max_nodes += std::exchange(terms.spares, 0);
  if (terms.max_nodes + terms.spares > 1 && (terms.can_regroup() || rendezvous.node_timeout))
    terms.lease_seconds = rendezvous.node_timeout.value_or(default_lease_seconds);
  return terms;
}

message::Join introduce(const Settings& settings, const Placement& placement, Node& node, const NodeRole& role) {
  const auto& workers = settings.workers;
  const NodeReport report{
      .facts = node.info().facts.texts(),
      .findings = condense(node.findings()),
      .plugins = collect(node.plugins(), &PluginRunner::name),
      .strict = settings.checks.policy.strict,
      .problem = node.problem(),
      .entrypoint = workers.entrypoint.empty() ? "" : fs::path(workers.entrypoint.front()).filename().string(),
      .address = node.info().address,
      .server_address = role.server_address,
      .local_addr = placement.port_is_promised || placement.one_machine ? "" : settings.rendezvous.local_addr,
      .why_no_store = why_no_store(workers, node.inventory(), node.variables().env()),
      .jax = node.inventory().python.jax,
      .audits = node.audits()};
  return {.terms = terms_of(settings, placement, ""),
          .host = node.info().host,
          .role = workers.role,
          .workers = node.info().workers,
          .node_rank = placement.node_rank,
          .rank_may_repeat = placement.rank_may_repeat,
          .scheduler_index = placement.one_machine ? role.local.index : placement.scheduler_index,
          .console = placement.console,
          .hosts_server = role.hosts_server,
          .shares_host = node.neighbours().count > 1,
          .grace_seconds = workers.grace_seconds,
          .decision_seconds = longest_decision_seconds(node),
          .payload = dump_json(report)};
}

}  // namespace gpulaunch
