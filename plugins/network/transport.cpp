#include "plugins/network/transport.hpp"

#include "launcher/sdk/values.hpp"
#include "plugins/network/ports.hpp"

namespace gpulaunch::network {
namespace {

const Fabric& fabric_of(const Host& host) { return host.facts.fabric; }
bool has_vendor_transport(const Host& host) { return fabric_of(host).platform.ready; }

bool vendor_serves_all(const std::vector<Host>& hosts) {
  return std::ranges::all_of(hosts, [&](const Host& host) {
    return has_vendor_transport(host) &&
           fabric_of(host).platform.transport == fabric_of(hosts.front()).platform.transport;
  });
}

std::string layer_name(const std::string& link_layer) { return link_layer == "Ethernet" ? "RoCE" : link_layer; }

// What a host would use if the others had it too.
std::string own_transport(const Host& host) {
  const auto& platform = fabric_of(host).platform;
  return platform.ready && !platform.over_verbs ? platform.transport
                                                : layer_name(best_link_layer(fabric_of(host).ports));
}

// "a, b have X; c has Y"
template <class Describe>
std::string contrast(const std::vector<Host>& hosts, Describe describe) {
  std::map<std::string, Strings> groups;
  for (const auto& host : hosts) groups[describe(host)].push_back(host.name);
  auto in_order = collect(groups, [](const auto& group) { return std::pair(group.first, group.second); });
  // The odd ones out come first.
  std::ranges::stable_sort(in_order, {}, [](const auto& group) { return group.second.size(); });
  in_order.resize(std::min<std::size_t>(in_order.size(), 4));
  return join(collect(in_order,
                      [](const auto& group) {
                        return text("{} {} {}", abbreviate(group.second, 4), group.second.size() == 1 ? "has" : "have",
                                    group.first);
                      }),
              "; ");
}

template <class Describe>
bool differ(const std::vector<Host>& hosts, Describe describe) {
  const auto first = describe(hosts.front());
  return std::ranges::any_of(hosts, [&](const Host& host) { return describe(host) != first; });
}

std::vector<std::size_t> ports_used(const RailChoice& rails) {
  return collect(rails.used, [](const auto& used) { return used.size(); });
}

class TransportChooser {
 public:
  explicit TransportChooser(const TransportQuestion& question)
      : question_(question), hosts_(question.hosts), rails_(hosts_), hoped_(rails_.choose()), plan_(choice_.plan) {}

  TransportChoice choose() {
    plan_.across_hosts = hosts_.size() > 1 || question_.job.command == Mode::env;
    for (const auto& host : hosts_) choice_.ports.push_back({.left_out = fabric_of(host).left_out});
    const auto& platform = fabric_of(hosts_.front()).platform;
    if (wants_verbs(hosts_)) {
      choose_verbs();
    } else if (vendor_serves_all(hosts_) && !platform.over_verbs) {
      plan_.carrier = Carrier::vendor;
      plan_.why = "every node has its plugin";
    } else {
      do_without_rdma();
    }
    plan_.expects_rdma = plan_.expects_rdma || uses_rdma();
    if (plan_.across_hosts && uses_rdma()) name_transport();
    if (plan_.across_hosts) compare_given_transports();
    add_reservations();
    for (auto& finding : choice_.findings) {
      if (question_.job.require_rdma && finding.severity == Severity::error && !finding.certainty)
        finding.certainty = Certainty::proof;
    }
    return std::move(choice_);
  }

 private:
  [[nodiscard]] bool uses_rdma() const { return plan_.carrier == Carrier::verbs || plan_.carrier == Carrier::vendor; }
  [[nodiscard]] Severity shortfall() const { return question_.job.require_rdma ? Severity::error : Severity::warning; }
  [[nodiscard]] Severity certain_failure() const { return question_.needs_nccl ? Severity::error : shortfall(); }
  void add(Finding finding) { choice_.findings.push_back(std::move(finding)); }

  void choose_verbs() {
    if (question_.rounds.empty()) {
      choose_untested();
      return;
    }
    const auto trials = rails_.read(question_.rounds);
    append(choice_.findings, collect(trials.damage, proven));
    const auto chosen = rails_.choose(trials);
    const auto setting = setting_beyond_the_test();
    if (!trials.all_worked && !setting.empty()) {
      leave_to_nccl(setting);
      // A port is given up only when two whole rounds agree.
    } else if (!trials.complete && ports_used(chosen) != ports_used(hoped_)) {
      leave_undecided("the RDMA test could not run: " +
                          (trials.problems.empty() ? "a node did not take part" : abbreviate(trials.problems, 2)),
                      "check `ibv_devinfo` and the kernel log there");
    } else if (chosen.used.empty()) {
      give_up_rdma(
          "network.rdma_dead",
          text("the RDMA ports are active, but carry no data around the job{}",
               trials.failures.empty() ? ", though some pairs of them work" : ": " + abbreviate(trials.failures, 1)),
          "check the subnet manager and partitions, or for RoCE the routes, VLANs, MTU and switches, between those "
          "nodes");
    } else {
      choice_.proven = trials.damage.empty();
      take(chosen, &trials);
    }
  }

  // Cited; empty without one. With these NCCL connects in ways that our verbs test does not.
  [[nodiscard]] std::string setting_beyond_the_test() const {
    for (const auto& host : hosts_) {
      const auto& fabric = fabric_of(host);
      for (const std::string name : {"NCCL_NET_PLUGIN", "NCCL_IB_PKEY_VALUE", "NCCL_IB_SUBNET_AWARE_ROUTING"}) {
        const bool is_on = !has(Strings{"", "0", "none"}, lower(given_value(fabric.given, name)));
        if (is_on && !fabric.platform.variables.contains(name)) return cite(fabric.given, name);
      }
    }
    return "";
  }

  void leave_to_nccl(const std::string& setting) {
    plan_.carrier = Carrier::undecided;
    plan_.expects_rdma = true;
    plan_.why = text("RDMA is left to NCCL, as {} is beyond the RDMA test", setting);
    // Where NCCL is tested, its log shows whether it is on RDMA.
    add({"network.rdma_inconclusive", question_.needs_nccl ? Severity::note : shortfall(),
         plan_.why + ". No RDMA variable is set"});
  }

  void choose_untested() {
    const auto& first = *hoped_.used.front().front().port;
    if (plan_.across_hosts && !has_routable_address(first) && !given_gid_index(fabric_of(hosts_.front()).given)) {
      leave_undecided(
          text("{} has only link-local addresses, which reach other nodes only on the same switch", first.name()),
          "give its interface an address, or run `gpulaunch doctor` on two nodes to try it");
      return;
    }
    take(hoped_, nullptr);
  }

  void leave_undecided(const std::string& cause, const std::string& cure) {
    plan_.carrier = Carrier::undecided;
    plan_.why = "RDMA is left to NCCL, as " + cause;
    add({"network.rdma_inconclusive", shortfall(), cause + ". No RDMA variable is set", cure});
  }

  void take(const RailChoice& chosen, const RailTrials* trials) {
    plan_.carrier = Carrier::verbs;
    choice_.link_layer = chosen.link_layer;
    plan_.why = choice_.proven ? "each carried a checked RDMA write between nodes" : "not tested";
    for (std::size_t host = 0; host < hosts_.size(); ++host) {
      const auto& used = chosen.used[host];
      choice_.ports[host].used =
          collect(used, [](const Endpoint& endpoint) { return ChosenPort{endpoint.port->name(), endpoint.gid}; });
      for (const auto& port : fabric_of(hosts_[host]).ports) {
        if (find_by(used, &Endpoint::port, &port) == nullptr) leave_out(host, port, used, trials);
      }
    }
    compare_ports(chosen);
    if (trials != nullptr) report_dead_first_choice(chosen);
  }

  void leave_out(std::size_t host, const RdmaPort& port, const std::vector<Endpoint>& used, const RailTrials* trials) {
    const auto& fabric = fabric_of(hosts_[host]);
    const double top =
        std::ranges::max(collect(used, [](const Endpoint& endpoint) { return endpoint.port->rate_gbps; }));
    auto& reason = choice_.ports[host].left_out[port.name()];
    if (port.link_layer != choice_.link_layer) {
      reason = text("it is {}, and the job uses {}", layer_name(port.link_layer), layer_name(choice_.link_layer));
    } else if (!was_meant_for_use(host, port)) {
      reason = is_slower_class(port.rate_gbps, top) ? text("it has {:g} Gb/s, and others {:g}", port.rate_gbps, top)
                                                    : "NCCL takes at most 32 ports";
    } else if (trials == nullptr) {
      reason = "it has no counterpart on every node";
    } else {
      reason = "it does not reach every node";
      // One that reaches nobody is most likely on another network by design, or is the cause of another finding.
      const bool partly = rails_.ever_worked(*trials, host, port);
      if (ports_are_given(fabric)) {
        const bool is_picked = has(fabric.picked, port.name());
        add({"network.user_port_unreachable", is_picked ? certain_failure() : Severity::note,
             text("{} selects {}, which does not reach every node{}", cite(fabric.given, "NCCL_IB_HCA"), port.name(),
                  is_picked ? "" : ". Every GPU has a better port, so NCCL leaves it idle"),
             is_picked ? "unset it, and only ports that work are chosen" : "", hosts_[host].name});
      } else {
        const Finding finding{"network.rdma_port_unreachable", partly ? Severity::warning : Severity::note,
                              text("in the RDMA test, port {} reaches {}", port.name(),
                                   partly ? "only some nodes" : "neither neighbour of this node"),
                              "if it belongs to the job's fabric, check its cable and switch", hosts_[host].name};
        add(partly ? suspected(finding) : finding);
      }
    }
  }

  // Or else it was passed over before any test.
  [[nodiscard]] bool was_meant_for_use(std::size_t host, const RdmaPort& port) const {
    return hoped_.link_layer != port.link_layer || find_by(hoped_.used[host], &Endpoint::port, &port) != nullptr;
  }

  static double bandwidth_of(const std::vector<Endpoint>& used) {
    double total = 0;
    for (const auto& endpoint : used) total += endpoint.port->rate_gbps;
    return total;
  }

  // The management network can carry RDMA too, and is no substitute.
  void report_dead_first_choice(const RailChoice& chosen) {
    const auto& hoped = hoped_.used.front();
    const auto& got = chosen.used.front();
    const auto was_hoped_for = [&](const Endpoint& own) {
      return find_by(hoped, &Endpoint::port, own.port) != nullptr;
    };
    if (std::ranges::any_of(got, was_hoped_for) || bandwidth_of(hoped) <= bandwidth_of(got)) return;
    add(suspected(
        {"network.faster_network_broken", Severity::warning,
         text("only {:g} Gb/s of {} work, because {} and the other ports of its kind carry no data around the "
              "job",
              bandwidth_of(got), layer_name(chosen.link_layer), hoped.front().port->name()),
         "check that fabric's switches and subnet manager"}));
  }

  void compare_ports(const RailChoice& chosen) {
    const auto place_of = [&](const Host& host) { return &host - hosts_.data(); };
    const auto capacity = [&](const Host& host) {
      const auto& used = chosen.used[place_of(host)];
      return text("{} with {:g} Gb/s", counted(std::ssize(used), "port"), bandwidth_of(used));
    };
    if (differ(hosts_, capacity)) {
      const Finding uneven{"network.rdma_uneven", Severity::warning,
                           text("the nodes' {} ports differ, and the poorest sets the pace: {}",
                                layer_name(chosen.link_layer), contrast(hosts_, capacity)),
                           "`gpulaunch topo` there shows a port that is down, slow or not granted"};
      add(ports_used(chosen) == ports_used(hoped_) ? uneven : suspected(uneven));
    }
    const auto mtu = [&](const Host& host) {
      int least = 0;
      for (const auto& endpoint : chosen.used[place_of(host)]) {
        const auto* nic = endpoint.gid ? find_by(host.facts.nics, &Nic::name, endpoint.gid->netdev) : nullptr;
        if (nic != nullptr && (least == 0 || nic->mtu < least)) least = nic->mtu;
      }
      return least;
    };
    if (differ(hosts_, mtu) && std::ranges::all_of(hosts_, mtu)) {
      add({"network.mtu_mismatch", Severity::warning,
           "the MTUs of the RoCE interfaces differ: " +
               contrast(hosts_, [&](const Host& host) { return std::to_string(mtu(host)); }),
           "give them all the fabric's MTU"});
    }
  }

  void do_without_rdma() {
    if (differ(hosts_, own_transport)) {
      give_up_rdma("network.rdma_not_everywhere",
                   "the nodes have no RDMA transport in common: " +
                       contrast(hosts_,
                                [](const Host& host) {
                                  const auto own = own_transport(host);
                                  return own.empty() ? text("none ({})", why_no_transport(host)) : own;
                                }),
                   "give every node the same devices, libraries and variables");
    } else if (std::ranges::any_of(hosts_, [](const Host& host) { return fabric_of(host).nccl_would_try; }) &&
               plan_.across_hosts) {
      give_up_rdma("network.rdma_dead", "NCCL would try RDMA, and fail: " + fabric_of(hosts_.front()).why_none, "");
    } else if (question_.job.require_rdma && hosts_.front().facts.reservations.obstacles.empty()) {
      add({"network.rdma_missing", Severity::error, "--require-rdma was given, but " + why_no_transport(hosts_.front()),
           "run on nodes that have RDMA, and grant it to the container", hosts_.front().name});
    }
  }

  static std::string why_no_transport(const Host& host) {
    const auto& platform = fabric_of(host).platform;
    return platform.applies() || platform.over_verbs ? fabric_of(host).why_none
                                                     : text("it cannot use {}", platform.transport);
  }

  // Proposes TCP for every node, unless the user's variables ask for RDMA in so many words.
  void give_up_rdma(const std::string& id, const std::string& cause, const std::string& cure) {
    if (const auto setting = setting_beyond_the_test(); !setting.empty() && id == "network.rdma_dead") {
      leave_to_nccl(setting);
      return;
    }
    for (const auto& host : hosts_) {
      const auto& fabric = fabric_of(host);
      for (const std::string name : {"NCCL_NET", "NCCL_IB_HCA", "NCCL_IB_GID_INDEX"}) {
        const bool takes_rdma = fabric.nccl_would_try || has_vendor_transport(host);
        if (!takes_rdma || given_value(fabric.given, name).empty() || fabric.platform.variables.contains(name))
          continue;
        plan_.carrier = Carrier::undecided;
        plan_.why = "RDMA cannot work, and your variables ask for it";
        add({id, certain_failure(),
             text("{}. {} asks for RDMA on {}, so NCCL would hang or fail", cause, cite(fabric.given, name), host.name),
             text("{}{}unset that variable, and the job falls back to TCP", cure, cure.empty() ? "" : "; or ")});
        return;
      }
    }
    plan_.carrier = Carrier::sockets;
    plan_.nccl_net = "Socket";
    plan_.why = "RDMA cannot work for the whole job: see " + id;
    const Finding finding{id, shortfall(), cause, cure};
    add(question_.job.require_rdma ? finding : suspected(finding));
  }

  void name_transport() {
    const auto& platform = fabric_of(hosts_.front()).platform;
    plan_.uses_platform_transport = vendor_serves_all(hosts_);
    if (plan_.uses_platform_transport) {
      plan_.nccl_net = platform.pin ? platform.transport : "";
      return;
    }
    // Naming NCCL's own transport would shut out a plugin such as SHARP's, which is right only if some node lacks it.
    const bool plugin_everywhere =
        std::ranges::all_of(hosts_, [](const Host& host) { return fabric_of(host).net_plugin; });
    if (!plugin_everywhere || std::ranges::any_of(hosts_, has_vendor_transport)) plan_.nccl_net = "IB";
    plan_.nodes_differ = differ(
        hosts_, [](const Host& host) { return std::pair(fabric_of(host).net_plugin, has_vendor_transport(host)); });
  }

  void compare_given_transports() {
    const auto users = [](const Host& host) {
      const auto& fabric = fabric_of(host);
      return fabric.platform.variables.contains("NCCL_NET") ? "" : given_value(fabric.given, "NCCL_NET");
    };
    const auto first = std::ranges::find_if(hosts_, [&](const Host& host) { return !users(host).empty(); });
    if (first == hosts_.end()) return;
    if (uses_rdma()) plan_.nccl_net = users(*first);
    plan_.nodes_differ = differ(hosts_, users);
    if (std::ranges::all_of(hosts_, [&](const Host& host) {
          return users(host).empty() || lower(users(host)) == lower(users(*first));
        }))
      return;
    add({"network.transports_differ", certain_failure(),
         "NCCL_NET differs between nodes, and NCCL would hang: " +
             contrast(hosts_, [&](const Host& host) { return users(host).empty() ? "none" : users(host); }),
         "unset it everywhere"});
  }

  void add_reservations() {
    // A run on one machine loses nothing without RDMA, but the doctor is asked on one machine before a larger job.
    const bool rdma_matters = plan_.across_hosts || question_.job.command == Mode::doctor || question_.job.require_rdma;
    for (const auto& host : hosts_) {
      auto [obstacles, across_hosts, doubts, remarks] = host.facts.reservations;
      for (auto& obstacle : obstacles) obstacle.severity = uses_rdma() ? Severity::warning : shortfall();
      Findings found;
      // A vendor's transport has no use for the verbs ports beside it.
      if (rdma_matters && plan_.carrier != Carrier::vendor) append(found, obstacles);
      if (plan_.across_hosts) append(found, across_hosts);
      if (plan_.across_hosts && !choice_.proven && choice_.link_layer != "InfiniBand") append(found, doubts);
      if (question_.job.command != Mode::run) append(found, remarks);
      for (auto& finding : found) finding.node = host.name;
      append(choice_.findings, found);
    }
  }

  const TransportQuestion& question_;
  const std::vector<Host>& hosts_;
  Rails rails_;
  RailChoice hoped_;  // before any test
  TransportChoice choice_;
  TransportPlan& plan_;
};

}  // namespace

bool wants_verbs(const std::vector<Host>& hosts) {
  const bool vendor_instead = vendor_serves_all(hosts) && !fabric_of(hosts.front()).platform.over_verbs;
  return !vendor_instead && Rails(hosts).could_serve_all();
}

TransportChoice choose_transport(const TransportQuestion& question) { return TransportChooser(question).choose(); }

}  // namespace gpulaunch::network
