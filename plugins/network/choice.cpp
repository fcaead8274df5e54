#include "plugins/network/choice.hpp"

#include "launcher/sdk/values.hpp"

namespace gpulaunch::network {
namespace {

using tcp_ring::one_stream_ceiling;
using Trials = std::vector<const Trial*>;

bool is_twice_as_fast(const Trial& fast, const Trial& slow) {
  const bool beyond_measure = std::min(fast.bits_per_second(), slow.bits_per_second()) >= one_stream_ceiling;
  const double baseline = beyond_measure ? slow.candidate.advertised_bits_per_second() : slow.bits_per_second();
  return baseline > 0 &&
         (beyond_measure ? fast.candidate.advertised_bits_per_second() : fast.bits_per_second()) >= 2 * baseline;
}

// Traffic for an address can leave by another interface, as it does for a container bridge behind an overlay.
bool is_direct(const Trial& trial) {
  for (std::size_t host = 0; host < trial.links.size(); ++host) {
    const auto& addresses = trial.candidate.attachments[host].nic.addresses;
    if (find_by(addresses, &InterfaceAddress::address, trial.links[host].source) == nullptr) return false;
  }
  return true;
}

bool is_tunnel(const Trial& trial) { return trial.candidate.attachments.front().nic.tunnel; }

// Among the interfaces that NCCL would take, on every host or on every host where the user chose them.
bool nccl_would_use(const std::vector<Host>& hosts, const Trial& trial, bool only_where_chosen = false) {
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    const auto& facts = hosts[host].facts;
    if (only_where_chosen && !facts.user_chose) continue;
    if (!has(facts.nccl_interfaces, trial.candidate.attachments[host].nic.name)) return false;
  }
  return true;
}

// A platform may keep its fast interfaces for its own transport.
bool platform_would_use(const std::vector<Host>& hosts, const Trial& trial) {
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    if (!has(hosts[host].facts.fabric.platform.interfaces, trial.candidate.attachments[host].nic.name)) return false;
  }
  return true;
}

// Keeps those that pass, unless none does.
template <class Test>
bool prefer(Trials& trials, Test test) {
  const bool any = std::ranges::any_of(trials, [&](const Trial* trial) { return test(*trial); });
  if (any) std::erase_if(trials, [&](const Trial* trial) { return !test(*trial); });
  return any;
}

const Trial& fastest(const Trials& trials) {
  const auto* best = trials.front();
  for (const auto* trial : trials) {
    if (is_twice_as_fast(*trial, *best) ||
        (trial->bits_per_second() > best->bits_per_second() && !is_twice_as_fast(*best, *trial))) {
      best = trial;
    }
  }
  return *best;
}

bool shares_an_interface(const Trial& a, const Trial& b) {
  for (std::size_t host = 0; host < a.candidate.attachments.size(); ++host) {
    if (a.candidate.attachments[host].nic.name == b.candidate.attachments[host].nic.name) return true;
  }
  return false;
}

std::string describe_dead_links(const std::vector<Host>& hosts, const Trial& trial) {
  Strings dead;
  for (std::size_t host = 0; host < trial.links.size(); ++host) {
    const auto& link = trial.links[host];
    if (link.works()) continue;
    dead.push_back(text("{} to {} at {} ({})", hosts[host].name, hosts[(host + 1) % hosts.size()].name, link.target,
                        link.error.empty() ? "the data arrived damaged" : link.error));
  }
  return abbreviate(dead, 3);
}

std::string describe(const Trial& trial) {
  if (!trial.works()) return trial.candidate.label() + " does not reach every node";
  if (trial.links.empty() && trial.bits_per_second() == 0) return trial.candidate.label();
  return text("{} {} {}", trial.candidate.label(), trial.links.empty() ? "advertises" : "measured",
              describe_rate(trial.bits_per_second()));
}

std::string explain(const std::vector<Trial>& trials, const Trials& chosen) {
  Strings others;
  for (const auto& trial : trials) {
    if (!has(chosen, &trial)) others.push_back(describe(trial));
  }
  const auto used = abbreviate(collect(chosen, [](const Trial* trial) { return describe(*trial); }), 4);
  return others.empty() ? used : text("{}; not used: {}", used, abbreviate(others, 4));
}

// Those whose links both fail, when every dead link has such an end. Their neighbours work with their other neighbours.
Strings hosts_cut_off(const std::vector<Host>& hosts, const Trial& trial) {
  const auto count = hosts.size();
  const auto works = [&](std::size_t link) { return trial.links[link % count].works(); };
  const auto is_cut_off = [&](std::size_t host) { return !works(host + count - 1) && !works(host); };
  Strings names;
  for (std::size_t host = 0; host < count; ++host) {
    // Of two in a row, either may be sound.
    if (!works(host) && is_cut_off(host) == is_cut_off(host + 1)) return {};
    if (is_cut_off(host)) names.push_back(hosts[host].name);
  }
  return names;
}

// A network that works for some nodes is meant to work for all. If it would have been the faster, that is a fault.
void find_lost_networks(const std::vector<Host>& hosts, const std::vector<Trial>& trials, const Trial& chosen,
                        Choice& choice) {
  auto& findings = choice.findings;
  for (const auto& trial : trials) {
    Trial working_part{trial.candidate};
    std::ranges::copy_if(trial.links, std::back_inserter(working_part.links), &tcp_ring::Link::works);
    if (trial.works() || working_part.links.empty() || !is_twice_as_fast(working_part, chosen)) continue;
    const auto cut_off = hosts_cut_off(hosts, trial);
    for (const auto& host : cut_off) add_once(choice.holding_back, host);
    findings.push_back({"network.faster_network_broken", Severity::warning,
                        text("the job uses {}, because the faster {} fails from {}", chosen.candidate.label(),
                             trial.candidate.label(), describe_dead_links(hosts, trial)),
                        text("check that interface's cable, route and firewall on {}",
                             cut_off.empty() ? "those nodes" : abbreviate(cut_off)),
                        cut_off.size() == 1 ? cut_off.front() : ""});
  }
  const double speed = chosen.bits_per_second() < one_stream_ceiling
                           ? chosen.bits_per_second()
                           : std::max(chosen.bits_per_second(), chosen.candidate.advertised_bits_per_second());
  for (const auto& [example, missing_on] : find_partial_networks(hosts)) {
    if (example.nic.speed_mbps * 1e6 < 2 * speed) continue;
    for (const auto& host : missing_on) add_once(choice.holding_back, host);
    findings.push_back({"network.faster_network_missing", Severity::warning,
                        text("the job uses {}, because the faster {} is down or missing on {}",
                             chosen.candidate.label(), example.nic.name, abbreviate(missing_on)),
                        "bring that interface up there, or attach that network to the pod",
                        missing_on.size() == 1 ? missing_on.front() : ""});
  }
}

// Those that the user's list takes beside the ones that work.
Findings find_stray_interfaces(const std::vector<Host>& hosts, const Trials& working, bool carries_payload) {
  Findings findings;
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    const auto& facts = hosts[host].facts;
    if (!facts.user_chose) continue;
    auto stray = carries_payload ? facts.nccl_interfaces : Strings{facts.nccl_interfaces.front()};
    // Loopback has a finding of its own.
    std::erase_if(stray, [&](const std::string& name) {
      return find_by(facts.nics, &Nic::name, name) == nullptr || std::ranges::any_of(working, [&](const Trial* trial) {
               return trial->candidate.attachments[host].nic.name == name;
             });
    });
    if (stray.empty()) continue;
    findings.push_back(
        {"network.user_matches_too_much", Severity::warning,
         text("{} also selects {}, which does not reach every node", facts.interfaces_setting, abbreviate(stray)),
         text("unset it, or set it to ={}", working.front()->candidate.attachments[host].nic.name), hosts[host].name});
  }
  return findings;
}

Findings compare_mtus(const std::vector<Host>& hosts, const Trial& trial) {
  const auto mtus =
      collect(trial.candidate.attachments, [](const Attachment& attachment) { return attachment.nic.mtu; });
  const auto [least, most] = std::ranges::minmax_element(mtus);
  if (*least == *most || *least == 0) return {};
  return {{"network.mtu_mismatch", Severity::warning,
           text("the MTU of {} is {} on {} and {} on {}", trial.candidate.label(), *least,
                hosts[least - mtus.begin()].name, *most, hosts[most - mtus.begin()].name),
           "give every node the network's MTU; large packets can be dropped without a word"}};
}

Finding nothing_works(const std::vector<Host>& hosts, const std::vector<Trial>& trials) {
  const auto reasons = collect(trials, [&](const Trial& trial) {
    return text("{} fails from {}", trial.candidate.label(), describe_dead_links(hosts, trial));
  });
  return {"network.no_common_network", Severity::warning,
          text("no network was found that reaches every node, so no interface is set{}",
               reasons.empty() ? "" : ": " + abbreviate(reasons, 2)),
          "let the nodes reach each other on any TCP port: NCCL and Gloo pick theirs at random"};
}

}  // namespace

std::size_t Trial::working_links() const { return std::ranges::count_if(links, &tcp_ring::Link::works); }

double Trial::bits_per_second() const {
  if (links.empty()) return candidate.advertised_bits_per_second();
  auto rates = collect(links, &tcp_ring::Link::bits_per_second);
  std::ranges::sort(rates);
  return rates[rates.size() < 3 ? 0 : rates.size() / 2];
}

bool worth_repeating(const std::vector<Trial>& trials) {
  return std::ranges::none_of(trials, &Trial::works) ||
         std::ranges::any_of(trials, [](const Trial& trial) { return !trial.works() && trial.working_links() > 0; });
}

Choice choose(const std::vector<Host>& hosts, const std::vector<Trial>& trials, bool carries_payload) {
  Trials pool;
  for (const auto& trial : trials) {
    if (trial.works()) pool.push_back(&trial);
  }
  if (pool.empty()) return {.findings = {nothing_works(hosts, trials)}};

  Choice choice;
  const auto& best_of_all = fastest(pool);
  const auto chooser = std::ranges::find_if(hosts, [](const Host& host) { return host.facts.user_chose; });
  const bool user_chose = chooser != hosts.end();
  if (user_chose && !prefer(pool, [&](const Trial& trial) { return nccl_would_use(hosts, trial, true); })) {
    choice.findings.push_back(
        suspected({"network.user_interface_unreachable", Severity::warning,
                   chooser->facts.interfaces_setting + " is kept, but selects no network that reaches every node",
                   text("unset it, or select {}", best_of_all.candidate.label())}));
  } else if (user_chose) {
    append(choice.findings, find_stray_interfaces(hosts, pool, carries_payload));
  }
  const bool platform_chose = prefer(pool, [&](const Trial& trial) { return platform_would_use(hosts, trial); });
  prefer(pool, is_direct);
  const auto& best = fastest(pool);
  prefer(pool, [&](const Trial& trial) { return !is_twice_as_fast(best, trial); });
  prefer(pool, [&](const Trial& trial) { return nccl_would_use(hosts, trial); });
  prefer(pool, [](const Trial& trial) { return !is_tunnel(trial); });
  prefer(pool, [](const Trial& trial) { return !trial.candidate.v6; });
  // Unmeasured, an interface that an RDMA port stands behind is the likelier fabric.
  prefer(pool, [&](const Trial& trial) {
    return trial.links.empty() &&
           has(hosts.front().facts.fabric_interfaces, trial.candidate.attachments.front().nic.name);
  });
  for (const auto* trial : pool) {
    if (std::ranges::none_of(choice.networks, [&](const Trial* kept) { return shares_an_interface(*kept, *trial); })) {
      choice.networks.push_back(trial);
    }
  }

  const auto& primary = *choice.networks.front();
  choice.why = explain(trials, choice.networks);
  if (platform_chose)
    choice.why = text("the {} profile's choice: {}", hosts.front().facts.fabric.platform.name, choice.why);
  append(choice.findings, compare_mtus(hosts, primary));
  // With RDMA, these interfaces carry only the set-up, so their speed is no loss.
  if (!carries_payload) return choice;
  find_lost_networks(hosts, trials, primary, choice);
  if (user_chose && is_twice_as_fast(best_of_all, best)) {
    choice.findings.push_back({"network.user_interface_slow", Severity::note,
                               text("{} selects {}, although {}", chooser->facts.interfaces_setting,
                                    primary.candidate.label(), describe(best_of_all))});
  }
  return choice;
}

}  // namespace gpulaunch::network
