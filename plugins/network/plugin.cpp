#include "plugins/network/plugin.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/inventory/system.hpp"
#include "plugins/network/choice.hpp"
#include "plugins/network/nccl_rules.hpp"
#include "plugins/network/rdma.hpp"

namespace gpulaunch::network {
namespace {

constexpr std::size_t largest_sample = 4U << 20U;
constexpr int samples = 3;

struct NetworkPlan {
  bool loopback = false;
  bool v6 = false;
  std::string why;
  std::string link_layer;
};
GPULAUNCH_JSON(NetworkPlan, loopback, v6, why, link_layer)

Findings check_user_interfaces(const Request& request, const std::optional<UserSetting>& for_nccl,
                               const Strings& nccl_selects) {
  Findings findings;
  const auto names = collect(request.inventory.nics, &Nic::name);
  const auto existing = "this node has " + abbreviate(names);
  if (for_nccl && nccl_selects.empty()) {
    findings.push_back({"network.user_interface_missing", Severity::warning,
                        text("NCCL_SOCKET_IFNAME={}, from {}, selects no interface, and NCCL will not start",
                             for_nccl->value, for_nccl->source),
                        "unset it, or correct it: " + existing});
  }
  for (const auto& name : split(value_of(request.env, "GLOO_SOCKET_IFNAME"), ',')) {
    if (has(names, name)) continue;
    findings.push_back(
        {"network.user_interface_missing", Severity::warning,
         text("GLOO_SOCKET_IFNAME names '{}', which is no interface here, and Gloo will not start", name),
         "unset it, or give whole names without ^ or =: " + existing});
  }
  return findings;
}

Reply inspect(const Request& request) {
  const auto& inventory = request.inventory;
  auto users = user_setting("NCCL_SOCKET_IFNAME", request.env, inventory);
  if (users && users->value.size() < 2) users.reset();
  NetworkFacts facts{
      .network_id = inventory.network_id,
      .nccl_interfaces = nccl_interfaces(inventory.nics, users ? std::optional(users->value) : std::nullopt),
      .user_chose = users.has_value(),
      .rdma_ports = inventory.rdma_ports};
  // A Kubernetes host has hundreds of veths with only a link-local address. The leader need not hear of them.
  std::ranges::copy_if(inventory.nics, std::back_inserter(facts.nics), [](const Nic& nic) {
    return !nic.loopback &&
           std::ranges::any_of(nic.addresses, [](const auto& entry) { return !entry.address.starts_with("fe80:"); });
  });
  return {.findings = check_user_interfaces(request, users, facts.nccl_interfaces), .facts = facts};
}

struct Layout {
  std::vector<Host> hosts;
  std::vector<std::size_t> host_of_node;
};

Layout lay_out(const std::vector<NodeInfo>& nodes) {
  Layout layout;
  std::map<std::string, std::size_t> by_id;
  for (int node = 0; node < std::ssize(nodes); ++node) {
    auto facts = nodes[node].facts.at("network").get<NetworkFacts>();
    const auto [entry, is_new] = by_id.emplace(facts.network_id, layout.hosts.size());
    if (is_new) layout.hosts.push_back({nodes[node].host, node, nodes[node].address, std::move(facts)});
    layout.host_of_node.push_back(entry->second);
  }
  return layout;
}

PluginRound ring_round(const std::vector<Host>& hosts, const std::vector<Candidate>& candidates,
                       double connect_seconds) {
  TaskGroup ring{.nodes = collect(hosts, &Host::node)};
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    const auto addresses =
        collect(candidates, [&](const Candidate& candidate) { return candidate.attachments[host].address.address; });
    ring.tasks.emplace_back(tcp_ring::RingTask{addresses, connect_seconds, largest_sample, samples});
  }
  return {{std::move(ring)}, true};
}

// Each link as it did in its best round: a busy machine can spoil a measurement, but never improve one.
std::vector<Trial> read_trials(const std::vector<Candidate>& candidates, const std::vector<PluginRound>& rounds) {
  auto trials = collect(candidates, [](const Candidate& candidate) { return Trial{candidate}; });
  for (const auto& round : rounds) {
    const auto& results = round.groups.front().results;
    for (std::size_t host = 0; host < results.size(); ++host) {
      auto links = results[host].result.is_array() ? results[host].result.get<std::vector<tcp_ring::Link>>()
                                                   : std::vector<tcp_ring::Link>();
      links.resize(trials.size(), {.target = "its address", .error = "the test did not run"});
      for (std::size_t network = 0; network < trials.size(); ++network) {
        auto& known = trials[network].links;
        const auto& link = links[network];
        known.resize(results.size());
        if (!known[host].works() || (link.works() && link.bits_per_second > known[host].bits_per_second))
          known[host] = link;
      }
    }
  }
  return trials;
}

Reply verdict(const Layout& layout, const std::vector<Trial>& trials) {
  const auto choice = choose(layout.hosts, trials);
  const auto rdma = choose_link_layer(layout.hosts);
  const bool v6 = !choice.networks.empty() && choice.networks.front()->candidate.v6;
  Reply reply{
      .findings = choice.findings, .plan = NetworkPlan{false, v6, choice.why, rdma.link_layer}, .summary = choice.why};
  append(reply.findings, rdma.findings);
  if (!rdma.link_layer.empty()) {
    reply.summary += text("{}RDMA over {}", reply.summary.empty() ? "" : "; ",
                          rdma.link_layer == "Ethernet" ? "RoCE" : rdma.link_layer);
  }
  for (const auto host : layout.host_of_node) {
    reply.node_plans.emplace_back(
        collect(choice.networks, [&](const Trial* trial) { return trial->candidate.attachments[host].nic.name; }));
  }
  for (const auto& trial : trials) {
    reply.details["networks"].push_back({{"name", trial.candidate.label()},
                                         {"chosen", has(choice.networks, &trial)},
                                         {"reaches_all", trial.links.empty() ? Json() : Json(trial.works())},
                                         {"bits_per_second", trial.bits_per_second()}});
  }
  return reply;
}

Reply decide(const Request& request) {
  if (request.phase != Phase::choose) return {};
  const auto layout = lay_out(request.nodes);
  const bool can_measure = request.job.command != Mode::env;
  if (can_measure && layout.hosts.size() == 1) {
    return {.plan = NetworkPlan{.loopback = true, .why = "the whole job is on this machine"},
            .summary = "loopback, as the whole job is on this machine"};
  }
  const auto candidates = find_candidates(layout.hosts);
  const auto trials = read_trials(candidates, request.rounds);
  const auto done = request.rounds.size();
  if (can_measure && !candidates.empty() && (done == 0 || (done == 1 && worth_repeating(trials)))) {
    const double patience = request.settings.at("connect_timeout").get<double>() * (done == 0 ? 1 : 2);
    return {.round = ring_round(layout.hosts, candidates, patience)};
  }
  return verdict(layout, trials);
}

Reply measure(const Request& request, const Exchange& exchange) {
  return {.result = tcp_ring::run(request.task.get<tcp_ring::RingTask>(), exchange,
                                  Clock::now() + from_seconds(request.timeout))};
}

Reply configure(const Request& request) {
  if (request.plan.is_null()) return {};
  const auto plan = request.plan.get<NetworkPlan>();
  const auto& nics = request.inventory.nics;
  const auto* loopback = find_by(nics, &Nic::loopback, true);
  const auto interfaces =
      plan.loopback ? Strings{loopback != nullptr ? loopback->name : "lo"} : request.node_plan.get<Strings>();
  auto devices = choose_ports(request.inventory.rdma_ports, plan.link_layer);

  Reply reply;
  const auto set = [&](const char* name, const std::string& value, const std::string& why) {
    reply.changes.push_back({ChangeAction::by_default, name, value, why});
  };
  if (!devices.empty()) {
    set("NCCL_IB_HCA", nccl_exact_list(devices),
        text("the fastest usable {} ports; every node has one", plan.link_layer));
  }
  if (interfaces.empty()) return reply;
  set("NCCL_SOCKET_IFNAME", nccl_exact_list(interfaces), plan.why);
  set("GLOO_SOCKET_IFNAME", interfaces.front(), plan.why);
  append(devices, interfaces);
  set("UCX_NET_DEVICES", join(devices, ","), plan.why);
  const auto* primary = find_by(nics, &Nic::name, interfaces.front());
  if (plan.v6 && primary != nullptr && !contains(primary->addresses.front().address, ":")) {
    set("NCCL_SOCKET_FAMILY", "AF_INET6", text("{} reaches every node only over IPv6", primary->name));
  }
  return reply;
}

}  // namespace

BuiltinPlugin plugin() {
  return {"network",
          {{.hook = Hook::inspect, .pure = inspect},
           {.hook = Hook::decide, .pure = decide},
           {.hook = Hook::measure, .in_probe = measure},
           {.hook = Hook::configure, .pure = configure}}};
}

}  // namespace gpulaunch::network
