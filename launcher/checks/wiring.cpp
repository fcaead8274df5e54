#include "launcher/checks/wiring.hpp"

#include "launcher/base/address.hpp"
#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

std::string public_server_address(const std::vector<Member>& members) {
  for (const auto& member : members) {
    if (!is_loopback_address(member.report.server_address)) return member.report.server_address;
  }
  return "";
}

bool shares_machine_with_server(const Member& member) {
  return member.entry.hosts_server || is_loopback_address(member.report.address) ||
         member.report.address == member.report.server_address;
}

}  // namespace

Findings compare_members(const std::vector<Member>& members) {
  Findings findings;
  std::map<std::string, const Member*> first_of_role;
  Strings asked_for_zero;
  const auto& leader = members.front();
  for (const auto& member : members) {
    const auto& host = member.entry.host;
    const auto& first = *first_of_role.emplace(member.entry.role, &member).first->second;
    if (member.report.entrypoint != first.report.entrypoint) {
      findings.push_back(
          {"launcher.scripts_differ", Severity::warning,
           text("this node runs {} and {} runs {}, both in the role '{}'", member.report.entrypoint, first.entry.host,
                first.report.entrypoint, member.entry.role),
           "if these are two jobs, give each its own --rdzv-id or port; if one, give the nodes different --role names",
           host});
    }
    if (member.report.plugins != leader.report.plugins) {
      findings.push_back(
          {"launcher.plugins_differ", Severity::warning,
           text("this node has the plugins [{}] and {} has [{}]; one that any node lacks decides nothing",
                join(member.report.plugins, ", "), leader.entry.host, join(leader.report.plugins, ", ")),
           "give every node the same configuration", host});
    }
    if (member.entry.is_remembered) {
      findings.push_back({"launcher.host_remembered", Severity::note,
                          "this host had a fault in an earlier job, so it is checked more fully",
                          "gpulaunch bad-hosts says which, and can forget it", host});
    }
    if (member.entry.asked_rank == 0) asked_for_zero.push_back(host);
  }
  if (asked_for_zero.size() > 1) {
    findings.push_back(
        {"launcher.node_rank_ignored", Severity::note,
         text("{} all asked for node rank 0, so they were ranked by host name", abbreviate(asked_for_zero))});
  }
  return findings;
}

Findings describe_ring(const std::vector<Member>& members, int segment) {
  std::set<std::string> domains;
  Strings unknown;
  int crossings = 0;
  const auto* previous = &members.back().entry.domain;
  for (const auto& [entry, report] : members) {
    if (entry.domain.empty()) unknown.push_back(entry.host);
    crossings += static_cast<int>(entry.domain != *std::exchange(previous, &entry.domain));
    domains.insert(entry.domain);
  }
  if (segment > 1 && !unknown.empty()) {
    return {{"launcher.topology_unknown", Severity::warning,
             text("no NVLink domain or switch is known for {}, so a segment may span several", abbreviate(unknown)),
             "give --topology or --topology-file"}};
  }
  if (domains.size() < 2 || !unknown.empty()) return {};
  const bool is_least = crossings == std::ssize(domains);
  return {{"launcher.ring_crossings", Severity::note,
           text("the nodes are in {} NVLink domains or under as many switches, and the ring of ranks crosses between "
                "them {} times, {}",
                domains.size(), crossings, is_least ? "which is the least" : "as ranks were fixed or kept")}};
}

std::vector<NodeInfo> take_node_infos(std::vector<Member>& members) {
  const auto server = public_server_address(members);
  std::vector<NodeInfo> nodes;
  for (auto& member : members) {
    const bool over_loopback = is_loopback_address(member.report.address) && !server.empty();
    nodes.push_back({member.entry.host, member.entry.workers, over_loopback ? server : member.report.address,
                     Facts(std::exchange(member.report.facts, {})), member.entry.is_remembered});
  }
  return nodes;
}

WiringPlan plan_wiring(const std::vector<Member>& members, bool port_is_promised, bool server_is_standalone) {
  WiringPlan plan{.wiring = {.server_address = public_server_address(members)}};
  auto& wiring = plan.wiring;
  for (const auto& member : members) {
    if (plan.why_no_store.empty()) plan.why_no_store = member.report.why_no_store;
    plan.needs_jax_port = plan.needs_jax_port || member.report.jax;
    if (member.entry.hosts_server) wiring.master_host = member.report.local_addr;
  }
  const auto& zero = members.front();
  wiring.rank_zero_host = zero.report.local_addr;
  if (wiring.rank_zero_host.empty() && !shares_machine_with_server(zero)) wiring.rank_zero_host = zero.report.address;
  wiring.store_is_served = plan.why_no_store.empty();
  if (wiring.store_is_served && !server_is_standalone) return plan;

  wiring.master_host = wiring.rank_zero_host;
  plan.needs_master_port = !port_is_promised || !zero.entry.hosts_server;
  plan.store = plan.needs_master_port ? message::StorePlace::elsewhere : message::StorePlace::on_this_port;
  return plan;
}

}  // namespace gpulaunch
