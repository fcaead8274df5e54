#include "launcher/sdk/values.hpp"
#include "plugins/libs/stack.hpp"
#include "plugins/network/choice.hpp"
#include "plugins/network/hooks.hpp"
#include "plugins/network/ports.hpp"
#include "plugins/network/ucx.hpp"

namespace gpulaunch::network {
namespace {

constexpr std::size_t largest_sample = 4U << 20U;
constexpr int samples = 3;

struct Layout {
  std::vector<Host> hosts;
  std::vector<std::size_t> host_of_node;
};

// Nodes with the same key are one host.
Layout lay_out(const std::vector<NodeInfo>& nodes, std::string (*key_of)(const NetworkFacts&)) {
  Layout layout;
  std::map<std::string, std::size_t> by_key;
  std::vector<int> first_nodes;
  for (int node = 0; node < std::ssize(nodes); ++node) {
    const auto [entry, is_new] = by_key.emplace(key_of(*facts_of(nodes[node])), first_nodes.size());
    if (is_new) first_nodes.push_back(node);
    layout.host_of_node.push_back(entry->second);
  }
  layout.hosts = collect_in_parallel(
      first_nodes, [&](int node) { return Host{nodes[node].host, node, nodes[node].address, *facts_of(nodes[node])}; });
  return layout;
}

std::string network_stack(const NetworkFacts& facts) { return facts.network_id; }
// Containers on the host's network can still differ in their devices, libraries and variables.
std::string stack_and_fabric(const NetworkFacts& facts) { return facts.network_id + dump_json(facts.fabric); }

// What the calls of one phase have in common.
struct Survey {
  Layout stacks;
  std::optional<Layout> fabrics;  // where they are not the stacks
  std::optional<std::vector<Candidate>> candidates;
};

Survey& survey_of(const DecideRequest& request) {
  if (!request.memory.has_value()) {
    auto& survey = request.memory.emplace<Survey>(Survey{lay_out(request.nodes, network_stack)});
    if (survey.stacks.hosts.size() < request.nodes.size()) survey.fabrics = lay_out(request.nodes, stack_and_fabric);
  }
  return std::any_cast<Survey&>(request.memory);
}

PluginRound ring_round(const std::vector<Host>& hosts, const std::vector<Candidate>& candidates,
                       double connect_seconds) {
  TaskGroup ring{.nodes = collect(hosts, &Host::node)};
  ring.tasks.resize(hosts.size());
  count_in_parallel(hosts.size(), [&](std::size_t host) {
    const auto addresses =
        collect(candidates, [&](const Candidate& candidate) { return candidate.attachments[host].address.address; });
    ring.tasks[host] = tcp_ring::RingTask{addresses, connect_seconds, largest_sample, samples};
  });
  return {{std::move(ring)}, true, std::nullopt, "TCP on every interface"};
}

// Each link as it did in its best round: a busy machine can spoil a measurement, but never improve one.
std::vector<Trial> read_trials(const std::vector<Candidate>& candidates, Rounds rounds) {
  auto trials = collect(candidates, [](const Candidate& candidate) { return Trial{candidate}; });
  for (const auto& round : rounds) {
    const auto& results = round.groups.front().results;
    for (auto& trial : trials) trial.links.resize(results.size());
    count_in_parallel(results.size(), [&](std::size_t host) {
      auto links = results[host].result.is_array() ? results[host].result.get<std::vector<tcp_ring::Link>>()
                                                   : std::vector<tcp_ring::Link>();
      links.resize(trials.size(), {.target = "its address", .error = "the test did not run"});
      for (std::size_t network = 0; network < trials.size(); ++network) {
        auto& known = trials[network].links;
        const auto& link = links[network];
        if (!known[host].works() || (link.works() && link.bits_per_second > known[host].bits_per_second))
          known[host] = link;
      }
    });
  }
  return trials;
}

bool is_verbs_round(const PluginRound& round) {
  const auto& tasks = round.groups.front().tasks;
  return !tasks.empty() && tasks.front().contains("verbs");
}

// Where verbs cannot be tried, TCP between the ports' own addresses is the next best witness.
void leave_out_ports_that_tcp_cannot_reach(Host& host, const Strings& reaching) {
  auto& fabric = host.facts.fabric;
  const auto netdev_of = [](const RdmaPort& port) { return port.gids ? port.gids->front().netdev : ""; };
  const auto reaches = [&](const RdmaPort& port) { return has(reaching, netdev_of(port)); };
  if (ports_are_given(fabric) || std::ranges::none_of(fabric.ports, reaches)) return;
  std::erase_if(fabric.ports, [&](const RdmaPort& port) {
    if (reaches(port) || find_by(host.facts.nics, &Nic::name, netdev_of(port)) == nullptr) return false;
    fabric.left_out[port.name()] = text("its interface {} does not reach every node", netdev_of(port));
    return true;
  });
}

std::string summarise_transport(const TransportChoice& choice, const Platform& platform) {
  const auto& plan = choice.plan;
  const auto on = platform.title.empty() ? "" : " on " + platform.title;
  if (plan.carrier == Carrier::vendor) return platform.transport + on;
  if (plan.carrier != Carrier::verbs) return plan.carrier == Carrier::sockets ? "no RDMA for the whole job" : "";
  const auto ports = collect(choice.ports.front().used, [](const ChosenPort& port) {
    return port.gid ? text("{} (GID {})", port.name, port.gid->index) : port.name;
  });
  return text("RDMA over {}{}{} through {}; {}", choice.link_layer == "Ethernet" ? "RoCE" : choice.link_layer,
              plan.uses_platform_transport ? " with " + platform.transport : "", on,
              ports.size() > 2 ? counted(std::ssize(ports), "port") : join(ports, " and "), plan.why);
}

class Decision {
 public:
  explicit Decision(const DecideRequest& request)
      : request_(request),
        survey_(survey_of(request)),
        stacks_(survey_.stacks),
        fabrics_(survey_.fabrics ? *survey_.fabrics : survey_.stacks),
        can_measure_(request.job.command != Mode::env),
        on_one_machine_(can_measure_ && stacks_.hosts.size() == 1),
        tcp_rounds_(request.rounds.begin(), std::ranges::find_if(request.rounds, is_verbs_round)),
        verbs_rounds_(Rounds(request.rounds).subspan(tcp_rounds_.size())) {}

  DecideReply choose_networks() {
    const double timeout = request_.settings.at("connect_timeout").get<double>();
    if (!survey_.candidates)
      survey_.candidates = on_one_machine_ ? std::vector<Candidate>() : find_candidates(stacks_.hosts);
    const auto& candidates = *survey_.candidates;
    trials_ = read_trials(candidates, tcp_rounds_);
    const auto done = tcp_rounds_.size();
    if (can_measure_ && !candidates.empty() && (done == 0 || (done == 1 && worth_repeating(trials_))))
      return {.round = ring_round(stacks_.hosts, candidates, timeout * (done == 0 ? 1 : 2))};

    const auto& hosts = fabrics_.hosts;
    if (!can_measure_ || hosts.size() == 1 || !wants_verbs(hosts)) return verdict();
    if (!request_.job.sysroot.empty()) {
      stand_in_for_verbs();
      return verdict();
    }
    const Rails rails(hosts);
    if (verbs_rounds_.empty()) return {.round = rails.likely_round(timeout)};
    if (verbs_rounds_.size() == 1 && !rails.read(verbs_rounds_).all_worked)
      return {.round = rails.thorough_round(3 * timeout)};
    return verdict();
  }

  // NCCL does not use UCX, so a job on plain TCP is spared the time unless it asks.
  [[nodiscard]] DecideReply verify() const {
    const auto& hosts = stacks_.hosts;
    if (hosts.size() == 1 || request_.plan.is_null() || !request_.job.sysroot.empty()) return {};
    if (!request_.rounds.empty()) return assess_ucx(hosts, request_.rounds.front());
    const bool on_verbs = request_.plan.get<NetworkPlan>().transport.carrier == Carrier::verbs;
    const bool has_ucx = std::ranges::all_of(hosts, [](const Host& host) { return host.facts.has_ucx; });
    if (!on_verbs && request_.job.check != CheckLevel::full) return {};
    if (!has_ucx)
      return {.findings = {{"network.ucx_skipped", Severity::skipped,
                            text("the UCX check: not every node has {}", ucx_soname)}}};
    DecideReply reply;
    reply.round =
        PluginRound{{{.nodes = collect(hosts, &Host::node), .task = {{"ucx", true}}}}, true, std::nullopt, "UCX"};
    return reply;
  }

 private:
  void stand_in_for_verbs() {
    for (auto& host : fabrics_.hosts) {
      Strings reaching;
      for (const auto& trial : trials_) {
        if (trial.works()) reaching.push_back(trial.candidate.attachments[stacks_.host_of_node[host.node]].nic.name);
      }
      leave_out_ports_that_tcp_cannot_reach(host, reaching);
    }
    findings_.push_back(
        {"network.rdma_skipped", Severity::skipped, "the RDMA test: no device is opened under --sysroot"});
  }

  // Those that NCCL would send over, and that are not chosen, though TCP has not shown them dead. A virtual one that
  // the other hosts have no counterpart of is a container's bridge.
  [[nodiscard]] Strings interfaces_passed_over(std::size_t host, const Strings& chosen) const {
    const auto& facts = stacks_.hosts[host].facts;
    auto names = chosen.empty() ? Strings() : facts.nccl_interfaces;
    std::erase_if(names, [&](const std::string& name) {
      const auto* nic = find_by(facts.nics, &Nic::name, name);
      bool was_tried = false;
      bool works = false;
      for (const auto& trial : trials_) {
        if (trial.candidate.attachments[host].nic.name != name) continue;
        was_tried = true;
        works = works || trial.works();
      }
      return has(chosen, name) || nic == nullptr || (was_tried ? !works : nic->pci_address.empty());
    });
    return names;
  }

  DecideReply verdict() {
    const bool needs_nccl = request_.job.nccl && std::ranges::any_of(request_.nodes, [](const NodeInfo& node) {
                              return stack_of(node).needs_cuda;
                            });
    const auto transport = choose_transport({fabrics_.hosts, request_.job, needs_nccl, verbs_rounds_});
    const bool on_rdma = transport.plan.carrier == Carrier::verbs || transport.plan.carrier == Carrier::vendor;
    Choice choice;
    choice.why = "the whole job is on this machine";
    if (!on_one_machine_) choice = choose(stacks_.hosts, trials_, !on_rdma);

    DecideReply reply;
    reply.findings = choice.findings;
    append(reply.findings, transport.findings);
    append(reply.findings, findings_);
    const auto is_holding_back = [&](const NodeInfo& node) { return has(choice.holding_back, node.host); };
    if (std::ranges::count_if(request_.nodes, is_holding_back) <= request_.expendable_nodes)
      reply.exclude = choice.holding_back;
    const bool v6 = !choice.networks.empty() && choice.networks.front()->candidate.v6;
    reply.plan = NetworkPlan{on_one_machine_, v6, choice.why, transport.link_layer, transport.plan};
    reply.node_plans = collect_in_parallel(request_.nodes, [&](const NodeInfo& info) {
      const auto node = &info - request_.nodes.data();
      const auto interfaces = collect(choice.networks, [&](const Trial* trial) {
        return trial->candidate.attachments[stacks_.host_of_node[node]].nic.name;
      });
      const auto passed_over = on_rdma ? Strings() : interfaces_passed_over(stacks_.host_of_node[node], interfaces);
      return Json(NodePlan{interfaces, passed_over, transport.ports[fabrics_.host_of_node[node]]});
    });

    const auto& platform = fabrics_.hosts.front().facts.fabric.platform;
    Strings parts{on_one_machine_ ? "loopback, as " + choice.why : choice.why};
    if (on_one_machine_ && request_.job.reachable) parts = {"left to the libraries, as other jobs may connect"};
    if (transport.plan.across_hosts || request_.job.command == Mode::doctor)
      parts.push_back(summarise_transport(transport, platform));
    std::erase(parts, "");
    reply.summary = join(parts, "; ");
    reply.details = {
        {"platform", platform.name},
        {"rdma", transport.plan.expects_rdma && transport.plan.across_hosts},
        {"transport", transport.plan.uses_platform_transport ? platform.transport : transport.plan.nccl_net},
        {"provider", transport.plan.uses_platform_transport ? platform.provider : ""},
        {"link_layer", transport.link_layer},
        {"rdma_proven", transport.proven},
        {"ports", transport.ports.front()}};
    for (const auto& trial : trials_) {
      reply.details["networks"].push_back({{"name", trial.candidate.label()},
                                           {"chosen", has(choice.networks, &trial)},
                                           {"reaches_all", trial.links.empty() ? Json() : Json(trial.works())},
                                           {"bits_per_second", trial.bits_per_second()}});
    }
    return reply;
  }

  const DecideRequest& request_;
  Survey& survey_;
  const Layout& stacks_;
  Layout& fabrics_;
  bool can_measure_;
  bool on_one_machine_;
  Rounds tcp_rounds_;
  Rounds verbs_rounds_;
  std::vector<Trial> trials_;
  Findings findings_;
};

}  // namespace

DecideReply decide(const DecideRequest& request) {
  if (has(collect_in_parallel(request.nodes, facts_of), nullptr)) {
    if (!request.job.require_rdma || request.phase != Phase::choose) return {};
    return {.findings = {proven({"network.rdma_inconclusive", Severity::error,
                                 "--require-rdma was given, and a node's devices could not be read"})}};
  }
  Decision decision(request);
  return request.phase == Phase::choose ? decision.choose_networks() : decision.verify();
}

}  // namespace gpulaunch::network
