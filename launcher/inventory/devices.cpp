#include "launcher/inventory/devices.hpp"

#include <ifaddrs.h>
#include <net/if.h>
#include <net/if_arp.h>
#include <unistd.h>

#include "launcher/base/address.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/inventory/pci.hpp"

namespace gpulaunch {
namespace {

Nic describe_nic(const Tree& given, const ifaddrs& entry) {
  const std::string name = entry.ifa_name;
  // An alias such as eth0:1 has its parent's attributes.
  const auto directory = fs::path("/sys/class/net") / name.substr(0, name.find(':'));
  const auto tree = given.holder_of(directory);
  const auto kind = tree.attribute(directory / "uevent");
  return {.name = name,
          .running = (entry.ifa_flags & IFF_RUNNING) != 0,
          .loopback = (entry.ifa_flags & IFF_LOOPBACK) != 0,
          .tunnel = has(std::array{ARPHRD_NONE, ARPHRD_TUNNEL, ARPHRD_TUNNEL6, ARPHRD_IPGRE, ARPHRD_SIT},
                        tree.number(directory / "type")) ||
                    contains(kind, "DEVTYPE=vxlan") || contains(kind, "DEVTYPE=geneve"),
          .mtu = tree.number(directory / "mtu").value_or(0),
          .speed_mbps = std::max(0, tree.number(directory / "speed").value_or(0)),
          .pci_address = pci_address_of(tree, directory)};
}

// The kernel lists routes to one destination by metric.
std::string default_route_interface() {
  for (const auto& line : split(read_file("/proc/net/route").value_or(""), '\n')) {
    const auto fields = split_list(line, '\t');
    if (fields.size() > 7 && fields[1] == "00000000" && fields[7] == "00000000") return fields[0];
  }
  return "";
}

}  // namespace

std::vector<Nic> read_nics(const Tree& tree) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, ::freeifaddrs);
  std::vector<Nic> nics;
  for (const auto* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const auto address = IpAddress::from_socket(entry->ifa_addr);
    if (!address || (entry->ifa_flags & IFF_UP) == 0) continue;
    auto* nic = find_by(nics, &Nic::name, entry->ifa_name);
    if (nic == nullptr) nic = &nics.emplace_back(describe_nic(tree, *entry));
    const auto mask = IpAddress::from_socket(entry->ifa_netmask);
    nic->addresses.push_back({address->to_string(), mask ? mask->set_bits() : address->bits()});
  }
  if (auto* nic = find_by(nics, &Nic::name, default_route_interface())) nic->default_route = true;
  return nics;
}

NvidiaHardware read_nvidia_hardware(const Tree& tree) {
  const auto banner = tree.attribute("/proc/driver/nvidia/version");
  NvidiaHardware hardware{.open_module = contains(banner, "Open Kernel Module")};
  for (const auto& word : split_list(banner.substr(0, banner.find('\n')), ' ')) {
    if (contains(word, ".") && word.find_first_not_of("0123456789.") == std::string::npos) {
      hardware.module_version = word;
      break;
    }
  }
  for (const auto& node : tree.glob("/dev/nvidia[0-9]*")) {
    ++hardware.device_nodes;
    // The kernel asks the device cgroup here too. Opening the node would start a cold GPU, which takes seconds.
    if (tree.is_live() && ::access(node.c_str(), R_OK | W_OK) != 0) ++hardware.denied_nodes;
  }
  hardware.peer_memory = tree.exists("/sys/module/nvidia_peermem/version") ||
                         !tree.glob("/sys/kernel/mm/memory_peers/nv_mem*/version").empty();
  return hardware;
}

std::string read_network_id() {
  std::error_code ignored;
  return text("{} {}", machine_id(), fs::read_symlink("/proc/self/ns/net", ignored).string());
}

bool has_address(const std::vector<Nic>& nics, const std::string& address) {
  const auto wanted = IpAddress::parse(address);
  return wanted && std::ranges::any_of(nics, [&](const Nic& nic) {
           return find_by(nic.addresses, &InterfaceAddress::address, wanted->to_string()) != nullptr;
         });
}

}  // namespace gpulaunch
