#include "plugins/network/candidates.hpp"

#include <map>
#include <set>

#include "launcher/sdk/values.hpp"

namespace gpulaunch::network {
namespace {

constexpr std::size_t max_candidates = 32;

using Attachments = std::vector<Attachment>;

Attachments attachments_of(const Host& host, bool v6) {
  Attachments found;
  for (const auto& nic : host.facts.nics) {
    const auto address = std::ranges::find_if(nic.addresses, [&](const InterfaceAddress& candidate) {
      const auto ip = IpAddress::parse(candidate.address);
      return ip && ip->is_v6() == v6 && !ip->is_link_local();
    });
    if (nic.running && !nic.loopback && address != nic.addresses.end()) found.push_back({nic, *address});
  }
  return found;
}

std::string subnet_of(const Attachment& attachment) {
  return Subnet::parse(text("{}/{}", attachment.address.address, attachment.address.prefix))
      .value_or(Subnet())
      .to_string();
}

// What ties an interface to its counterparts on other hosts.
Strings keys_of(const Host& host, const Attachment& attachment, int earlier_on_subnet) {
  const auto& name = attachment.nic.name;
  Strings keys{text("subnet {} {}", subnet_of(attachment), earlier_on_subnet)};
  // These bridges have their name on every host, and lead nowhere.
  if (!name.starts_with("docker") && !name.starts_with("virbr")) keys.push_back("name " + name);
  if (find_by(attachment.nic.addresses, &InterfaceAddress::address, host.rendezvous_address) != nullptr)
    keys.emplace_back("rendezvous");
  if (!host.facts.nccl_interfaces.empty() && host.facts.nccl_interfaces.front() == name) keys.emplace_back("nccl");
  return keys;
}

struct KeyedAttachment {
  Attachment attachment;
  Strings keys;
};

std::vector<KeyedAttachment> keyed_attachments_of(const Host& host, bool v6) {
  std::map<std::string, int> on_subnet;
  return collect(attachments_of(host, v6), [&](const Attachment& attachment) {
    return KeyedAttachment{attachment, keys_of(host, attachment, on_subnet[subnet_of(attachment)]++)};
  });
}

// By host.
using Group = std::map<std::size_t, const Attachment*>;

struct Grouping {
  std::vector<std::vector<KeyedAttachment>> attachments;  // what the groups point to
  Strings keys;                                           // in the order in which they were met
  std::map<std::string, Group> by_host;
};

Grouping group_attachments(const std::vector<Host>& hosts, bool v6) {
  Grouping grouping{collect_in_parallel(hosts, [&](const Host& host) { return keyed_attachments_of(host, v6); })};
  for (std::size_t index = 0; index < hosts.size(); ++index) {
    for (const auto& [attachment, keys] : grouping.attachments[index]) {
      for (const auto& key : keys) {
        auto& group = grouping.by_host[key];
        if (group.empty()) grouping.keys.push_back(key);
        group.emplace_hint(group.end(), index, &attachment);
      }
    }
  }
  return grouping;
}

// A bridge with the same address on every host would only connect each to itself.
bool addresses_differ(const Group& group) {
  std::set<std::string_view> addresses;
  return std::ranges::all_of(group,
                             [&](const auto& entry) { return addresses.insert(entry.second->address.address).second; });
}

Strings names_of(const Candidate& candidate) {
  return collect(candidate.attachments, [](const Attachment& attachment) { return attachment.nic.name; });
}

}  // namespace

std::string Candidate::label() const {
  Strings names;
  for (const auto& attachment : attachments) {
    if (names.size() < 3) add_once(names, attachment.nic.name);
  }
  return join(names, "/") + (v6 ? " (IPv6)" : "");
}

double Candidate::advertised_bits_per_second() const {
  return 1e6 *
         std::ranges::min(collect(attachments, [](const Attachment& attachment) { return attachment.nic.speed_mbps; }));
}

std::vector<Candidate> find_candidates(const std::vector<Host>& hosts) {
  std::vector<Candidate> candidates;
  std::set<Strings> seen;
  for (const bool v6 : {false, true}) {
    // NCCL and Gloo prefer an interface's IPv4 address. Its IPv6 one is worth a try only if the user went that way.
    if (v6 && contains(hosts.back().rendezvous_address, ":")) seen.clear();
    auto grouping = group_attachments(hosts, v6);
    std::ranges::stable_partition(grouping.keys, [](const auto& key) { return key == "nccl" || key == "rendezvous"; });
    for (const auto& key : grouping.keys) {
      const auto& group = grouping.by_host[key];
      if (group.size() != hosts.size() || !addresses_differ(group) || candidates.size() == max_candidates) continue;
      Candidate candidate{v6, collect(group, [](const auto& entry) { return *entry.second; })};
      if (seen.insert(names_of(candidate)).second) candidates.push_back(std::move(candidate));
    }
  }
  return candidates;
}

std::vector<PartialNetwork> find_partial_networks(const std::vector<Host>& hosts) {
  std::vector<PartialNetwork> partial;
  auto grouping = group_attachments(hosts, false);
  for (const auto& key : grouping.keys) {
    const auto& group = grouping.by_host[key];
    if (!key.starts_with("subnet") || group.size() == hosts.size() || 2 * group.size() <= hosts.size() ||
        !addresses_differ(group))
      continue;
    const auto& example = *group.begin()->second;
    // A routed network has a subnet for each rack, and one name.
    if (grouping.by_host["name " + example.nic.name].size() == hosts.size()) continue;
    auto& network = partial.emplace_back(PartialNetwork{example});
    for (std::size_t index = 0; index < hosts.size(); ++index) {
      if (!group.contains(index)) network.missing_on.push_back(hosts[index].name);
    }
  }
  return partial;
}

}  // namespace gpulaunch::network
