#include "launcher/report/topology.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/report/table.hpp"

namespace gpulaunch {
namespace {

std::string numeral(std::optional<int> number) { return number ? std::to_string(*number) : ""; }

std::string numa_node_at(const Inventory& inventory, const std::string& address) {
  const auto* device = find_by(inventory.pci, &PciDevice::address, address);
  return device != nullptr ? numeral(device->numa_node) : "";
}

std::string gpu_label(const PlacedGpu& gpu) { return gpu.cuda_index ? numeral(gpu.cuda_index) : "hidden"; }

Rows gpu_rows(const std::vector<PlacedGpu>& gpus) {
  Rows rows{{"GPU", "PCI", "NUMA", "Model"}};
  for (const auto& gpu : gpus) rows.push_back({gpu_label(gpu), gpu.pci_address, numeral(gpu.numa_node), gpu.name});
  return rows;
}

Rows port_rows(const Inventory& inventory) {
  Rows rows{{"RDMA port", "PCI", "NUMA", "Link", "Gb/s", "Interfaces", "GIDs", "State"}};
  for (const auto& port : inventory.rdma_ports) {
    Strings gids;
    for (const auto& gid : port.gids.value_or(std::vector<Gid>())) {
      if (!gid.address.starts_with("fe80:"))
        gids.push_back(text("{}={}/v{}", gid.index, gid.address, gid.roce_version));
    }
    const auto state = port.unusable.empty() ? "active" : text("active, but {}", port.unusable);
    rows.push_back({port.name(), port.pci_address, numa_node_at(inventory, port.pci_address), port.link_layer,
                    text("{:g}", port.rate_gbps), abbreviate(port.netdevs, 4), abbreviate(gids, 4),
                    port.active ? state : "down"});
  }
  return rows;
}

Rows interface_rows(const Inventory& inventory) {
  Rows rows{{"Interface", "PCI", "NUMA", "Gb/s", "MTU", "Address"}};
  for (const auto& nic : inventory.nics) {
    const auto& first = nic.addresses.front();
    if (nic.loopback || (nic.pci_address.empty() && first.address.starts_with("fe80:"))) continue;
    rows.push_back({nic.name, nic.pci_address, numa_node_at(inventory, nic.pci_address),
                    nic.speed_mbps > 0 ? text("{:g}", nic.speed_mbps / 1000.0) : "", std::to_string(nic.mtu),
                    text("{}/{}{}", first.address, first.prefix, nic.running ? "" : ", no carrier")});
  }
  return rows;
}

Rows distance_rows(const std::vector<PlacedGpu>& gpus) {
  Rows rows{{"Distance to GPU"}};
  Strings devices;
  for (const auto& gpu : gpus) {
    rows.front().push_back(gpu_label(gpu));
    for (const auto& [device, distance] : gpu.distances) add_once(devices, device);
  }
  std::ranges::sort(devices, natural_less);
  for (const auto& device : devices) {
    auto& row = rows.emplace_back(Strings{device});
    for (const auto& gpu : gpus)
      row.emplace_back(gpu.distances.contains(device) ? name_of(gpu.distances.at(device)) : "");
  }
  return rows;
}

PlacedGpu place_gpu(const Inventory& inventory, const Gpu& gpu, std::optional<int> cuda_index) {
  PlacedGpu placed{gpu.name, gpu.pci_address, cuda_index};
  const auto* own = find_by(inventory.pci, &PciDevice::address, gpu.pci_address);
  if (own == nullptr) return placed;
  placed.numa_node = own->numa_node;
  const auto measure_to = [&](const std::string& name, const std::string& address) {
    if (const auto* other = find_by(inventory.pci, &PciDevice::address, address))
      placed.distances[name] = pci_distance(*own, *other);
  };
  for (const auto& port : inventory.rdma_ports) measure_to(port.name(), port.pci_address);
  for (const auto& nic : inventory.nics) {
    if (find_by(inventory.rdma_ports, &RdmaPort::pci_address, nic.pci_address) == nullptr)
      measure_to(nic.name, nic.pci_address);
  }
  return placed;
}

}  // namespace

std::vector<PlacedGpu> place_gpus(const Inventory& inventory, const std::vector<Gpu>& on_the_bus) {
  std::vector<PlacedGpu> placed;
  placed.reserve(inventory.gpus.size());
  for (const auto& gpu : inventory.gpus) placed.push_back(place_gpu(inventory, gpu, static_cast<int>(placed.size())));
  for (const auto& gpu : on_the_bus) {
    if (find_by(inventory.gpus, &Gpu::pci_address, gpu.pci_address) == nullptr)
      placed.push_back(place_gpu(inventory, gpu, std::nullopt));
  }
  return placed;
}

std::string topology_tables(const Inventory& inventory, const std::vector<PlacedGpu>& gpus) {
  auto distances = table_of(distance_rows(gpus));
  if (!distances.empty()) {
    distances +=
        "\nPIX: one PCI switch. PXB: several. PHB: a host bridge. NODE: one NUMA node. SYS: across NUMA nodes.\n"
        "By default, NCCL uses GPUDirect RDMA at PIX and PXB.\n";
    if (inventory.machine.is_virtual)
      distances += "This is a virtual machine, so its PCI tree may not be the real one.\n";
  }
  Strings parts{gpus.empty() ? "No NVIDIA GPU.\n" : table_of(gpu_rows(gpus)),
                inventory.rdma_ports.empty() ? "No RDMA port.\n" : table_of(port_rows(inventory)),
                table_of(interface_rows(inventory)), distances};
  std::erase(parts, "");
  return join(parts, "\n");
}

}  // namespace gpulaunch
