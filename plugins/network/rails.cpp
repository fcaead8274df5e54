#include "plugins/network/rails.hpp"

#include "launcher/sdk/values.hpp"
#include "plugins/libs/nccl_symptoms.hpp"
#include "plugins/network/isolated.hpp"
#include "plugins/network/ports.hpp"

namespace gpulaunch::network {
namespace {

// NCCL takes no more ports than this, and a thorough round has the square of it in connections.
constexpr std::size_t most_endpoints = 32;

// What some ports add up to.
struct Capacity {
  double total = 0;
  double fastest = 0;

  void add(const RdmaPort& port) {
    total += port.rate_gbps;
    fastest = std::max(fastest, port.rate_gbps);
  }
};

bool roce_wins(const Capacity& roce, const Capacity& infiniband) {
  return roce.total > 0 && (roce.total >= 2 * infiniband.total ||
                            (roce.total >= infiniband.total && is_slower_class(infiniband.fastest, roce.fastest)));
}

// Of the ports of its link layer that are, or are not, of a slower class than the best of them.
double total_of_class(const std::vector<RdmaPort>& ports, const RdmaPort& member) {
  Capacity layer;
  for (const auto& port : ports) {
    if (port.link_layer == member.link_layer) layer.add(port);
  }
  Capacity own;
  for (const auto& port : ports) {
    if (port.link_layer == member.link_layer &&
        is_slower_class(port.rate_gbps, layer.fastest) == is_slower_class(member.rate_gbps, layer.fastest))
      own.add(port);
  }
  return own.total;
}

// Many slow rails are the fabric, beside one fast port for storage. So is a slow port that is some GPU's nearest.
bool is_negligible(const Fabric& fabric, const RdmaPort& port, const RdmaPort& beside) {
  return is_slower_class(port.rate_gbps, beside.rate_gbps) && !has(fabric.picked, port.name()) &&
         2 * total_of_class(fabric.ports, port) <= total_of_class(fabric.ports, beside);
}

// Every port's first address comes before any port's second, and the class with the most bandwidth first.
std::vector<Endpoint> endpoints_of(const std::vector<RdmaPort>& ports) {
  std::vector<std::pair<std::pair<std::size_t, double>, Endpoint>> ranked;
  for (const auto& port : ports) {
    const double total = total_of_class(ports, port);
    if (!port.gids) ranked.push_back({{0, -total}, {&port}});
    for (std::size_t rank = 0; port.gids && rank < port.gids->size(); ++rank)
      ranked.push_back({{rank, -total}, {&port, (*port.gids)[rank]}});
  }
  std::ranges::stable_sort(ranked, {}, [](const auto& entry) { return entry.first; });
  ranked.resize(std::min(ranked.size(), most_endpoints));
  return collect(ranked, [](const auto& entry) { return entry.second; });
}

IpAddress ip_of(const Endpoint& endpoint) {
  return IpAddress::parse(endpoint.gid ? endpoint.gid->address : "").value_or(IpAddress());
}

bool could_connect(const Endpoint& a, const Endpoint& b) {
  return a.port->link_layer == b.port->link_layer && ip_of(a).is_v6() == ip_of(b).is_v6();
}

// Whole bytes only: rails often have /32 addresses, so no netmask says where the network's part ends.
int shared_address_bytes(const Endpoint& a, const Endpoint& b) {
  if (!a.gid || !b.gid) return 0;
  const auto left = ip_of(a);
  const auto right = ip_of(b);
  int bytes = 0;
  while (8 * (bytes + 1) < left.bits() && left.masked(8 * (bytes + 1)) == right.masked(8 * (bytes + 1))) ++bytes;
  return bytes;
}

std::vector<int> places_of(const std::vector<bool>& alive) {
  std::vector<int> places;
  for (int place = 0; place < std::ssize(alive); ++place) {
    if (alive[place]) places.push_back(place);
  }
  return places;
}

// For each of `ours`, the one of `theirs` with the nearest address, or else the one at the same position.
EndpointPairs likely_partners(const std::vector<Endpoint>& here, const std::vector<int>& ours,
                              const std::vector<Endpoint>& there, const std::vector<int>& theirs) {
  EndpointPairs pairs;
  for (const int own : ours) {
    const int opposite = theirs[pairs.size() % theirs.size()];
    pairs.emplace_back(own, std::ranges::max(theirs, {}, [&](int other) {
                         return std::pair(shared_address_bytes(here[own], there[other]), other == opposite);
                       }));
  }
  return pairs;
}

// Drops the endpoints on one side of a link that have no live partner on the other. Says whether it dropped any.
bool drop_unpartnered(std::vector<bool>& own, const std::vector<bool>& other, const EndpointPairs& pairs,
                      bool own_sends) {
  std::vector<bool> kept(own.size());
  for (const auto& [from, to] : pairs) {
    const auto [mine, theirs] = own_sends ? std::pair(from, to) : std::pair(to, from);
    if (own[mine] && other[theirs]) kept[mine] = true;
  }
  return std::exchange(own, kept) != kept;
}

int given_number(const Host& host, const std::string& name) {
  return static_cast<int>(
      std::clamp(std::strtol(given_value(host.facts.fabric.given, name).c_str(), nullptr, 0), 0L, 255L));
}

}  // namespace

std::string Endpoint::label() const {
  return gid ? text("{} (GID {}, {})", port->name(), gid->index, gid->address) : port->name();
}

bool is_slower_class(double rate, double top_rate) { return rate > 0 && 2 * rate <= top_rate; }

std::string best_link_layer(const std::vector<RdmaPort>& ports) {
  std::map<std::string, Capacity> total;
  for (const auto& port : ports) {
    if (port.is_verbs() && !port.manages_nvswitch) total[port.link_layer].add(port);
  }
  if (total.size() < 2) return total.empty() ? "" : total.begin()->first;
  return roce_wins(total["Ethernet"], total["InfiniBand"]) ? "Ethernet" : "InfiniBand";
}

Rails::Rails(const std::vector<Host>& hosts)
    : hosts_(hosts),
      endpoints_(collect_in_parallel(hosts, [](const Host& host) { return endpoints_of(host.facts.fabric.ports); })) {}

// Leaves the endpoints that lie on a working path around the whole ring. So a dead port takes only itself out of a flat
// fabric, but its whole rail where rails do not meet: NCCL would pair the rest of that rail with ports that it cannot
// reach.
bool Rails::settle(Alive& alive, const Links* working) const {
  for (bool changed = working != nullptr; changed;) {
    changed = false;
    for (std::size_t host = 0; host < hosts_.size(); ++host)
      changed |= drop_unpartnered(alive[next(host)], alive[host], (*working)[host], false);
    for (auto host = hosts_.size(); host-- > 0;)
      changed |= drop_unpartnered(alive[host], alive[next(host)], (*working)[host], true);
  }
  return std::ranges::all_of(alive, [](const std::vector<bool>& own) { return has(own, true); });
}

Rails::Alive Rails::survivors_of(const std::string& link_layer, const Links* working) const {
  auto alive = collect(endpoints_, [&](const std::vector<Endpoint>& own) {
    return collect(own, [&](const Endpoint& endpoint) { return endpoint.port->link_layer == link_layer; });
  });
  if (!settle(alive, working)) return {};
  // Drops each endpoint that has a better one beside it, on the first few hosts, unless that breaks the ring.
  const auto narrow = [&](std::size_t hosts, auto is_better) {
    auto fewer = alive;
    count_in_parallel(hosts, [&](std::size_t host) {
      const auto places = places_of(alive[host]);
      for (const int place : places)
        fewer[host][place] = std::ranges::none_of(places, [&](int other) { return is_better(host, other, place); });
    });
    if (settle(fewer, working)) alive = std::move(fewer);
  };
  narrow(hosts_.size(), [&](std::size_t host, int other, int place) {
    const auto& fabric = hosts_[host].facts.fabric;
    return !ports_are_given(fabric) &&
           is_negligible(fabric, *endpoints_[host][place].port, *endpoints_[host][other].port);
  });
  // One host picks its addresses first, in case the others would each prefer a different network.
  for (const auto hosts : {std::size_t{1}, hosts_.size()}) {
    narrow(hosts, [&](std::size_t host, int other, int place) {
      return other < place && endpoints_[host][other].port == endpoints_[host][place].port;
    });
  }
  return alive;
}

Rails::Alive Rails::survivors(const Links* working) const {
  // Of the poorest host, without the ports that lie far from its GPUs.
  const auto capacity_of = [&](const Alive& alive) {
    std::vector<Capacity> capacities;
    for (const auto& used : choice_of(alive).used) {
      const auto& distant = hosts_[capacities.size()].facts.fabric.distant;
      auto& capacity = capacities.emplace_back();
      for (const auto& endpoint : used) {
        if (!has(distant, endpoint.port->name())) capacity.add(*endpoint.port);
      }
    }
    return std::ranges::min(capacities, {}, &Capacity::total);
  };
  auto infiniband = survivors_of("InfiniBand", working);
  auto roce = survivors_of("Ethernet", working);
  const bool take_roce = infiniband.empty() || (!roce.empty() && roce_wins(capacity_of(roce), capacity_of(infiniband)));
  return take_roce ? roce : infiniband;
}

RailChoice Rails::choice_of(const Alive& alive) const {
  RailChoice choice;
  choice.used.resize(alive.size());
  count_in_parallel(alive.size(), [&](std::size_t host) {
    auto& used = choice.used[host];
    for (const int place : places_of(alive[host])) {
      const auto& endpoint = endpoints_[host][place];
      if (find_by(used, &Endpoint::port, endpoint.port) == nullptr) used.push_back(endpoint);
    }
    std::ranges::sort(used, natural_less, [](const Endpoint& endpoint) { return endpoint.port->name(); });
  });
  if (!alive.empty()) choice.link_layer = choice.used.front().front().port->link_layer;
  return choice;
}

bool Rails::could_serve_all() const { return !survivors(nullptr).empty(); }

RailChoice Rails::choose() const { return choice_of(survivors(nullptr)); }

RailChoice Rails::choose(const RailTrials& trials) const { return choice_of(survivors(&trials.working)); }

PluginRound Rails::likely_round(double seconds) const {
  const auto alive = survivors(nullptr);
  Links links(hosts_.size());
  count_in_parallel(hosts_.size(), [&](std::size_t host) {
    const auto senders = places_of(alive[host]);
    const auto receivers = places_of(alive[next(host)]);
    auto pairs = likely_partners(endpoints_[host], senders, endpoints_[next(host)], receivers);
    for (const auto& [to, from] : likely_partners(endpoints_[next(host)], receivers, endpoints_[host], senders))
      add_once(pairs, {from, to});
    links[host] = std::move(pairs);
  });
  return round_of(links, seconds);
}

PluginRound Rails::thorough_round(double seconds) const {
  Links links(hosts_.size());
  for (std::size_t host = 0; host < hosts_.size(); ++host) {
    for (int from = 0; from < std::ssize(endpoints_[host]); ++from) {
      for (int to = 0; to < std::ssize(endpoints_[next(host)]); ++to) {
        if (could_connect(endpoints_[host][from], endpoints_[next(host)][to])) links[host].emplace_back(from, to);
      }
    }
  }
  return round_of(links, seconds);
}

PluginRound Rails::round_of(const Links& links, double seconds) const {
  TaskGroup ring{.nodes = collect(hosts_, &Host::node)};
  ring.tasks = collect_in_parallel(hosts_, [&](const Host& own) {
    const std::size_t host = &own - hosts_.data();
    const auto endpoints = collect(endpoints_[host], [](const Endpoint& endpoint) {
      return VerbsEndpoint{endpoint.port->device, endpoint.port->port, endpoint.gid ? endpoint.gid->index : 0};
    });
    return Json{{"verbs", VerbsTask{endpoints, links[host], links[(host + hosts_.size() - 1) % hosts_.size()], seconds,
                                    given_number(own, "NCCL_IB_PKEY"), given_number(own, "NCCL_IB_SL"),
                                    given_number(own, "NCCL_IB_TC")}}};
  });
  return {{std::move(ring)}, true, std::nullopt, "RDMA"};
}

std::string Rails::read_link(std::size_t host, const EndpointPairs& pairs, const VerbsResult& sent,
                             const VerbsResult& received, RailTrials& trials) const {
  const auto& receiver = hosts_[next(host)].name;
  std::string failure;
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    const auto path = [&] {
      return text("{} {} to {} {}", hosts_[host].name, endpoints_[host][pairs[i].first].label(), receiver,
                  endpoints_[next(host)][pairs[i].second].label());
    };
    const auto arrival = received.incoming.at(i);
    if (arrival == Arrival::damaged) {
      trials.damage.push_back({"network.wrong_values", Severity::error,
                               text("an RDMA write from {} arrived damaged", path()), damage_cure, receiver});
    }
    if (arrival != Arrival::none) {
      trials.working[host].push_back(pairs[i]);
      continue;
    }
    trials.all_worked = false;
    if (failure.empty())
      failure = text("{}: {}", path(), sent.outgoing.at(i).empty() ? "nothing arrived" : sent.outgoing[i]);
  }
  return failure;
}

RailTrials Rails::read(Rounds rounds) const {
  RailTrials trials;
  trials.working.resize(hosts_.size());
  Strings first_failure(hosts_.size());
  for (const auto& round : rounds) {
    const auto results = isolated_results(round);
    const auto transfers = collect_in_parallel(results, [](const Isolated& own) {
      return own.result.is_null() ? VerbsResult() : own.result.get<VerbsResult>();
    });
    const auto outgoing = collect_in_parallel(
        round.groups.front().tasks, [](const Json& task) { return task.at("verbs").get<VerbsTask>().outgoing; });
    for (std::size_t host = 0; host < hosts_.size(); ++host) {
      if (!results[host].problem.empty())
        add_once(trials.problems, text("on {}, {}", hosts_[host].name, results[host].problem));
      if (results[host].result.is_null() || results[next(host)].result.is_null()) {
        trials.complete = trials.all_worked = false;
        continue;
      }
      const auto failure = read_link(host, outgoing[host], transfers[host], transfers[next(host)], trials);
      if (first_failure[host].empty()) first_failure[host] = failure;
    }
  }
  for (std::size_t host = 0; host < hosts_.size(); ++host) {
    if (trials.working[host].empty() && !first_failure[host].empty()) trials.failures.push_back(first_failure[host]);
  }
  return trials;
}

bool Rails::ever_worked(const RailTrials& trials, std::size_t host, const RdmaPort& port) const {
  const auto is_its = [&](int place) { return endpoints_[host][place].port == &port; };
  return std::ranges::any_of(trials.working[host], is_its, &std::pair<int, int>::first) ||
         std::ranges::any_of(trials.working[(host + hosts_.size() - 1) % hosts_.size()], is_its,
                             &std::pair<int, int>::second);
}

}  // namespace gpulaunch::network
