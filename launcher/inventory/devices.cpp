#include "launcher/inventory/devices.hpp"

#include <fcntl.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <net/if_arp.h>

#include <cerrno>

#include "launcher/base/address.hpp"
#include "launcher/base/fd.hpp"
#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

int read_number(const fs::path& path) { return static_cast<int>(parse_integer(read_attribute(path)).value_or(0)); }

std::string pci_address_of(const fs::path& class_entry) {
  std::string found;
  // A virtio interface hangs one level below its PCI function.
  for (const auto& part : real_path(class_entry / "device")) {
    if (const auto& name = part.native(); std::ranges::count(name, ':') == 2 && contains(name, ".")) found = name;
  }
  return found;
}

Nic describe_nic(const fs::path& root, const ifaddrs& entry) {
  const std::string name = entry.ifa_name;
  // An alias such as eth0:1 has its parent's attributes.
  const auto directory = root / "sys/class/net" / name.substr(0, name.find(':'));
  const auto kind = read_attribute(directory / "uevent");
  return {.name = name,
          .running = (entry.ifa_flags & IFF_RUNNING) != 0,
          .loopback = (entry.ifa_flags & IFF_LOOPBACK) != 0,
          .tunnel = has(std::array{ARPHRD_NONE, ARPHRD_TUNNEL, ARPHRD_TUNNEL6, ARPHRD_IPGRE, ARPHRD_SIT},
                        read_number(directory / "type")) ||
                    contains(kind, "DEVTYPE=vxlan") || contains(kind, "DEVTYPE=geneve"),
          .mtu = read_number(directory / "mtu"),
          .speed_mbps = std::max(0, read_number(directory / "speed")),
          .pci_address = pci_address_of(directory)};
}

// Being listed in sysfs does not make a device usable: a container also needs its node, and the right to open it.
std::string why_unusable(const fs::path& root, const std::string& device) {
  const auto verbs = root / "sys/class/infiniband_verbs";
  for (const auto& entry : list_directory(verbs)) {
    if (read_attribute(verbs / entry / "ibdev") != device) continue;
    const Fd node(::open((root / "dev/infiniband" / entry).c_str(), O_RDWR | O_CLOEXEC));
    const int error = errno;
    return node ? "" : text("/dev/infiniband/{}: {}", entry, error_text(error));
  }
  return "it has no uverbs device";
}

Strings netdevs_of(const fs::path& device, int port) {
  Strings names;
  const auto by_gid = device / "ports" / std::to_string(port) / "gid_attrs/ndevs";
  for (const auto& index : list_directory(by_gid)) {
    if (auto name = read_attribute(by_gid / index); !name.empty()) add_once(names, std::move(name));
  }
  for (const auto& name : list_directory(device / "device/net")) {
    if (read_number(device / "device/net" / name / "dev_port") + 1 == port) add_once(names, name);
  }
  return names;
}

}  // namespace

std::vector<Nic> read_nics(const fs::path& root) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, ::freeifaddrs);
  std::vector<Nic> nics;
  for (const auto* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const auto address = IpAddress::from_socket(entry->ifa_addr);
    if (!address || (entry->ifa_flags & IFF_UP) == 0) continue;
    auto* nic = find_by(nics, &Nic::name, entry->ifa_name);
    if (nic == nullptr) nic = &nics.emplace_back(describe_nic(root, *entry));
    const auto mask = IpAddress::from_socket(entry->ifa_netmask);
    nic->addresses.push_back({address->to_string(), mask ? mask->set_bits() : address->bits()});
  }
  return nics;
}

std::vector<RdmaPort> read_rdma_ports(const fs::path& root) {
  std::vector<RdmaPort> ports;
  const auto devices = root / "sys/class/infiniband";
  for (const auto& name : list_directory(devices)) {
    const auto device = devices / name;
    const auto unusable = why_unusable(root, name);
    for (const auto& entry : list_directory(device / "ports")) {
      const int number = static_cast<int>(parse_integer(entry).value_or(0));
      const auto port = device / "ports" / entry;
      const auto rate = read_attribute(port / "rate");
      ports.push_back({.device = name,
                       .port = number,
                       .active = read_attribute(port / "state").starts_with("4:"),
                       .link_layer = read_attribute(port / "link_layer"),
                       .rate_gbps = parse_number(rate.substr(0, rate.find(' '))).value_or(0),
                       .pci_address = pci_address_of(device),
                       .unusable = unusable,
                       .netdevs = netdevs_of(device, number)});
    }
  }
  return ports;
}

NvidiaHardware read_nvidia_hardware(const fs::path& root) {
  NvidiaHardware hardware;
  const auto banner = read_attribute(root / "proc/driver/nvidia/version");
  for (const auto& word : split_list(banner.substr(0, banner.find('\n')), ' ')) {
    if (contains(word, ".") && word.find_first_not_of("0123456789.") == std::string::npos) {
      hardware.module_version = word;
      break;
    }
  }
  for (const auto& name : list_directory(root / "dev")) {
    if (name.starts_with("nvidia") && parse_integer(name.substr(6))) ++hardware.device_nodes;
  }
  const auto bus = root / "sys/bus/pci/devices";
  for (const auto& address : list_directory(bus)) {
    const bool gpu = read_attribute(bus / address / "vendor") == "0x10de" &&
                     read_attribute(bus / address / "class").starts_with("0x03");
    if (gpu && !path_exists(bus / address / "driver")) hardware.without_driver.push_back(address);
  }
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
