#include "launcher/inventory/pci.hpp"

#include <fcntl.h>
#include <linux/pci_regs.h>

#include "launcher/base/fd.hpp"
#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

constexpr const char* pci_bus = "/sys/bus/pci/devices";
constexpr const char* module_gpus = "/proc/driver/nvidia/gpus";

bool is_pci_address(const std::string& name) { return matches_pattern("????*:??:??.?", name); }

// Without root, only the first 64 bytes can be read, and the answer is no.
bool acs_redirects(const Tree& tree, const fs::path& bridge) {
  if (tree.is_recording()) tree.save_as(bridge / "config", read_file(tree.host_path(bridge / "config")).value_or(""));
  const Fd config(::open(tree.host_path(bridge / "config").c_str(), O_RDONLY | O_CLOEXEC));
  const auto word_at = [&](std::uint32_t offset) {
    std::uint32_t word = 0;
    return ::pread(config.get(), &word, sizeof word, offset) == sizeof word ? word : 0;
  };
  std::uint32_t offset = PCI_CFG_SPACE_SIZE;
  for (int left = PCI_CFG_SPACE_EXP_SIZE / 8; left > 0 && offset >= PCI_CFG_SPACE_SIZE; --left) {
    const auto header = word_at(offset);
    if (PCI_EXT_CAP_ID(header) == PCI_EXT_CAP_ID_ACS) {
      const auto control = word_at(offset + PCI_ACS_CAP) >> 16U;
      return (control & (PCI_ACS_RR | PCI_ACS_CR)) != 0;
    }
    offset = PCI_EXT_CAP_NEXT(header);
  }
  return false;
}

PciDevice describe_pci_device(const Tree& tree, const std::string& address, bool with_acs) {
  const auto directory = tree.resolve(fs::path(pci_bus) / address);
  PciDevice device{.address = address};
  if (const auto node = tree.number(directory / "numa_node"); node >= 0) device.numa_node = node;
  fs::path bridge;
  for (const auto& part : directory.parent_path()) {
    bridge /= part;
    if (matches_pattern("pci????*:??", part) || is_pci_address(part)) device.bridges.push_back(part);
    if (with_acs && is_pci_address(part) && acs_redirects(tree, bridge)) device.redirecting_bridges.push_back(part);
  }
  return device;
}

std::size_t shared_bridges(const PciDevice& a, const PciDevice& b) {
  return std::ranges::mismatch(a.bridges, b.bridges).in1 - a.bridges.begin();
}

}  // namespace

std::string pci_address_of(const Tree& tree, const fs::path& class_entry) {
  std::string found;
  // A virtio interface hangs one level below its PCI function.
  for (const auto& part : tree.resolve(class_entry / "device")) {
    if (is_pci_address(part)) found = part;
  }
  return found;
}

void read_pci_bus(const Tree& tree, Inventory& inventory) {
  const auto& ports = inventory.rdma_ports;
  for (const auto& address : tree.list(pci_bus)) {
    const auto directory = fs::path(pci_bus) / address;
    const int vendor = tree.number(directory / "vendor").value_or(0);
    const auto id = text("{:04x}:{:04x}", vendor, tree.number(directory / "device").value_or(0));
    add_once(inventory.machine.pci_ids, id);
    constexpr int nvidia = 0x10de;
    const bool has_module = tree.exists(fs::path(module_gpus) / address);
    const bool gpu = has_module || (vendor == nvidia && tree.attribute(directory / "class").starts_with("0x03"));
    const bool rdma = find_by(ports, &RdmaPort::pci_address, address) != nullptr;
    if (!gpu && !rdma && find_by(inventory.nics, &Nic::pci_address, address) == nullptr) continue;
    auto& device = inventory.pci.emplace_back(describe_pci_device(tree, address, rdma || (gpu && !ports.empty())));
    device.id = id;
    device.gpu = gpu;
    if (gpu && !has_module && !tree.exists(directory / "driver")) inventory.nvidia.without_driver.push_back(address);
  }
  // Natural order takes hexadecimal digits for letters.
  std::ranges::sort(inventory.pci, {}, &PciDevice::address);
}

std::vector<Gpu> describe_pci_gpus(const Tree& tree, const std::vector<PciDevice>& devices) {
  std::vector<Gpu> gpus;
  for (const auto& device : devices) {
    if (!device.gpu) continue;
    Gpu gpu{.name = "NVIDIA " + device.id, .pci_address = device.address, .selector = std::to_string(gpus.size())};
    const auto information = tree.attribute(fs::path(module_gpus) / device.address / "information");
    for (const auto& line : split(information, '\n')) {
      const auto value = trim(std::string_view(line).substr(line.find(':') + 1));
      if (line.starts_with("Model:")) gpu.name = value;
      if (line.starts_with("GPU UUID:")) gpu.uuid = value;
    }
    gpus.push_back(std::move(gpu));
  }
  return gpus;
}

PciDistance pci_distance(const PciDevice& a, const PciDevice& b) {
  const auto shared = shared_bridges(a, b);
  if (shared == 0) return a.numa_node == b.numa_node ? PciDistance::numa_node : PciDistance::system;
  if (shared == 1) return PciDistance::host_bridge;
  const bool near = std::max(a.bridges.size(), b.bridges.size()) <= shared + 1;
  return near ? PciDistance::one_switch : PciDistance::several_switches;
}

Strings redirecting_bridges_between(const PciDevice& a, const PciDevice& b) {
  Strings found;
  for (const auto* device : {&a, &b}) {
    for (auto place = shared_bridges(a, b); place < device->bridges.size(); ++place) {
      if (has(device->redirecting_bridges, device->bridges[place])) found.push_back(device->bridges[place]);
    }
  }
  return found;
}

}  // namespace gpulaunch
