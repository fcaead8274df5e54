#include "launcher/inventory/rdma_ports.hpp"

#include <fcntl.h>
#include <net/if_arp.h>

#include <cerrno>

#include "launcher/base/address.hpp"
#include "launcher/base/fd.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/inventory/pci.hpp"

namespace gpulaunch {
namespace {

struct Netdev {
  std::string name;
  std::string pci_address;
  int port = 1;
  std::string guid;  // of an IPoIB interface's port
  Strings lower;     // a bond's members, or a VLAN's or macvlan's parent
};

// The last eight bytes of a GID or of an IPoIB hardware address.
std::string guid_of(const std::string& address) {
  const auto digits = replace_all(address, ":", "");
  return digits.size() < 32 ? "" : digits.substr(digits.size() - 16);
}

std::vector<Netdev> read_netdevs(const Tree& tree) {
  const fs::path all = "/sys/class/net";
  return collect(tree.list(all), [&](const std::string& name) {
    const auto directory = all / name;
    Netdev netdev{.name = name, .pci_address = pci_address_of(tree, directory)};
    netdev.port +=
        std::max(tree.number(directory / "dev_port").value_or(0), tree.number(directory / "dev_id").value_or(0));
    if (tree.number(directory / "type") == ARPHRD_INFINIBAND)
      netdev.guid = guid_of(tree.attribute(directory / "address"));
    netdev.lower = split_list(tree.attribute(directory / "bonding/slaves"), ' ');
    for (const fs::path link : tree.glob(directory / "lower_*"))
      add_once(netdev.lower, link.filename().string().substr(std::string_view("lower_").size()));
    return netdev;
  });
}

// Being listed in sysfs does not make a device usable: a container also needs its node, and the right to open it.
std::string why_unusable(const Tree& tree, const std::string& device) {
  const fs::path verbs = "/sys/class/infiniband_verbs";
  for (const auto& entry : tree.list(verbs)) {
    if (tree.attribute(verbs / entry / "ibdev") != device) continue;
    const auto node = fs::path("/dev/infiniband") / entry;
    const bool refused = tree.is_live() && !Fd(::open(node.c_str(), O_RDWR | O_CLOEXEC));
    const int error = refused ? errno : ENOENT;
    return refused || !tree.exists(node) ? text("{}: {}", node.string(), error_text(error)) : "";
  }
  return "it has no uverbs device";
}

// Unused slots, and those of other containers, read as zeros and have no readable type.
std::optional<std::vector<Gid>> read_gids(const Tree& tree, const fs::path& port) {
  const auto slots = tree.list(port / "gids");
  if (slots.empty()) return std::nullopt;
  std::vector<Gid> gids;
  const bool has_types = tree.exists(port / "gid_attrs");
  for (const auto& slot : slots) {
    const auto address = IpAddress::parse(tree.attribute(port / "gids" / slot));
    if (!address || address->is_unspecified() || address->to_string() == "fe80::") continue;
    const auto type = tree.attribute(port / "gid_attrs/types" / slot);
    if (has_types && type.empty()) continue;
    gids.push_back({static_cast<int>(parse_integer(slot).value_or(0)), address->to_string(),
                    type.ends_with("v2") ? 2 : 1, tree.attribute(port / "gid_attrs/ndevs" / slot)});
  }
  return gids;
}

Strings netdevs_of(const RdmaPort& port, const std::string& guid, bool only_port, const std::vector<Netdev>& netdevs) {
  Strings names;
  for (const auto& gid : port.gids.value_or(std::vector<Gid>())) {
    if (!gid.netdev.empty()) add_once(names, gid.netdev);
  }
  for (const auto& netdev : netdevs) {
    const bool same_function = !port.pci_address.empty() && netdev.pci_address == port.pci_address;
    const bool has_guids = !guid.empty() && !netdev.guid.empty();
    if (has_guids ? guid == netdev.guid : same_function && (only_port || netdev.port == port.port))
      add_once(names, netdev.name);
  }
  // The list grows as it is walked, which finds a VLAN on a bond.
  for (std::size_t i = 0; i < names.size(); ++i) {
    for (const auto& netdev : netdevs) {
      if (has(netdev.lower, names[i])) add_once(names, netdev.name);
    }
  }
  return names;
}

// HGX boards reach their NVSwitches through slow InfiniBand functions, one of which says so in its vital product data.
// That is slow to read, may need root, and holds serial numbers.
bool manages_nvswitch(const Tree& tree, const RdmaPort& port) {
  constexpr double fastest_such_port = 100;
  if (!port.active || port.is_roce() || port.rate_gbps > fastest_such_port || port.pci_address.empty()) return false;
  const auto slot = port.pci_address.substr(0, port.pci_address.size() - 1);
  return std::ranges::any_of(tree.glob(text("/sys/bus/pci/devices/{}?/vpd", slot)), [&](const std::string& file) {
    constexpr const char* mark = "SMDL=SW_MNG";
    const bool is_marked = contains(read_file(tree.host_path(file)).value_or(""), mark);
    if (is_marked) tree.save_as(file, mark);
    return is_marked;
  });
}

}  // namespace

std::map<std::string, std::int64_t> read_error_counters(const Tree& tree, const RdmaPort& port) {
  std::map<std::string, std::int64_t> counters;
  for (const auto* name : {"link_downed", "excessive_buffer_overrun_errors", "local_link_integrity_errors",
                           "link_error_recovery", "symbol_error"}) {
    const auto file = text("/sys/class/infiniband/{}/ports/{}/counters/{}", port.device, port.port, name);
    if (const auto count = parse_integer(tree.attribute(file))) counters[name] = *count;
  }
  return counters;
}

std::vector<RdmaPort> read_rdma_ports(const Tree& tree) {
  const fs::path devices = "/sys/class/infiniband";
  const auto names = tree.list(devices);
  const auto netdevs = names.empty() ? std::vector<Netdev>() : read_netdevs(tree);
  std::vector<RdmaPort> ports;
  for (const auto& name : names) {
    const auto unusable = why_unusable(tree, name);
    const auto numbers = tree.list(devices / name / "ports");
    for (const auto& number : numbers) {
      const auto directory = devices / name / "ports" / number;
      const auto rate = tree.attribute(directory / "rate");
      RdmaPort port{.device = name,
                    .port = static_cast<int>(parse_integer(number).value_or(0)),
                    .active = tree.attribute(directory / "state").starts_with("4:"),
                    .link_layer = tree.attribute(directory / "link_layer"),
                    .rate_gbps = parse_number(rate.substr(0, rate.find(' '))).value_or(0),
                    .pci_address = pci_address_of(tree, devices / name),
                    .unusable = unusable};
      if (port.is_roce()) port.gids = read_gids(tree, directory);
      const auto guid = port.is_roce() ? "" : guid_of(tree.attribute(directory / "gids/0"));
      port.netdevs = netdevs_of(port, guid, numbers.size() == 1, netdevs);
      if (port.active) port.error_counters = read_error_counters(tree, port);
      port.manages_nvswitch = manages_nvswitch(tree, port);
      ports.push_back(std::move(port));
    }
  }
  return ports;
}

}  // namespace gpulaunch
