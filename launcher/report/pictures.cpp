#include "launcher/report/pictures.hpp"

#include <cmath>

#include "launcher/base/ranges.hpp"
#include "launcher/report/topology.hpp"

namespace gpulaunch {
namespace {

constexpr const char* failed_colour = "#d1242f";
constexpr double topology_width = 900;
constexpr double box_width = 290;

std::string svg(double width, double height, const std::string& title, const std::string& body) {
  return text(R"(<svg role="img" aria-label="{2}" viewBox="0 0 {0:.0f} {1:.0f}" width="{0:.0f}">{3}</svg>)", width,
              height, title, body);
}

std::string shortened(const std::string& name, std::size_t most) {
  // The end of a host's name is what tells it from the others.
  auto tail = name.size() > most ? name.size() - most + 1 : 0;
  while (tail > 0 && tail < name.size() && (static_cast<unsigned char>(name[tail]) & 0xC0U) == 0x80) ++tail;
  return escape_html(tail > 0 ? "…" + name.substr(tail) : name);
}

struct Device {
  std::string name;
  std::string detail;
  std::string pci_address;
  bool is_gpu = false;
  bool is_down = false;
  const PciDevice* pci = nullptr;
  double y = 0;
};

std::vector<Device> devices_of(const Inventory& inventory) {
  auto devices = collect(inventory.gpus,
                         [](const Gpu& gpu) { return Device{"GPU " + gpu.selector, gpu.name, gpu.pci_address, true}; });
  for (const auto& port : inventory.rdma_ports)
    devices.push_back({port.name(), text("{} {:g} Gb/s", port.link_layer, port.rate_gbps), port.pci_address, false,
                       !port.active || !port.unusable.empty()});
  for (const auto& nic : inventory.nics) {
    const bool has_port =
        std::ranges::any_of(inventory.rdma_ports, [&](const RdmaPort& port) { return has(port.netdevs, nic.name); });
    if (!nic.loopback && !has_port && !nic.addresses.front().address.starts_with("fe80:"))
      devices.push_back({nic.name, nic.addresses.front().address, nic.pci_address, false, !nic.running});
  }
  for (auto& device : devices) device.pci = find_by(inventory.pci, &PciDevice::address, device.pci_address);
  return devices;
}

std::string lines_to_nearest_nics(const Device& gpu, const std::vector<Device>& devices) {
  std::multimap<PciDistance, const Device*> nics;
  for (const auto& nic : devices) {
    if (gpu.is_gpu && !nic.is_gpu && gpu.pci != nullptr && nic.pci != nullptr)
      nics.emplace(pci_distance(*gpu.pci, *nic.pci), &nic);
  }
  if (nics.empty()) return "";
  const auto nearest = nics.begin()->first;
  auto lines = caption(box_width + 14, gpu.y + 4, "start", std::string(name_of(nearest)));
  for (const auto& [distance, nic] : nics) {
    if (distance != nearest) break;
    lines += text(R"(<line x1="{}" y1="{:.1f}" x2="{}" y2="{:.1f}" stroke="#57606a" stroke-dasharray="{}"/>)",
                  box_width + 50, gpu.y, topology_width - 10 - box_width, nic->y,
                  distance <= PciDistance::several_switches ? "0" : "4");
  }
  return lines;
}

// From pale for the usual rate to a deep orange for a tenth of it, so that the slow ones are what the eye finds.
std::string colour_of(double rate, double usual) {
  if (rate == 0) return failed_colour;
  const double shortfall = std::clamp(std::log10(usual / rate), 0.0, 1.0);
  const auto mix = [&](int from, int to) { return std::lround(from + (to - from) * shortfall); };
  return text("rgb({},{},{})", mix(108, 255), mix(166, 140), mix(217, 0));
}

std::string rate_or_failure(double rate) { return rate == 0 ? "failed" : describe_rate(rate); }

}  // namespace

std::string caption(double x, double y, const char* anchor, const std::string& markup, const std::string& attributes) {
  return text(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}" {}>{}</text>)", x, y, anchor, attributes, markup);
}

std::string block(double x, double y, double width, double height, const std::string& fill, const std::string& tip) {
  return text(R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" fill="{}"><title>{}</title></rect>)", x, y,
              width, height, fill, escape_html(tip));
}

std::string escape_html(std::string_view words) {
  auto markup = replace_all(printable(words), "&", "&amp;");
  for (const auto& [character, entity] : {std::pair("<", "&lt;"), {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}})
    markup = replace_all(markup, character, entity);
  return markup;
}

// GPUs on the left and NICs on the right, in a band for each NUMA node, with a line from each GPU to its nearest NICs.
std::string topology_picture(const Inventory& inventory) {
  constexpr double row = 34;
  constexpr double width = topology_width;
  auto devices = devices_of(inventory);

  std::map<std::optional<int>, std::vector<Device*>> bands;
  for (auto& device : devices) bands[device.pci != nullptr ? device.pci->numa_node : std::nullopt].push_back(&device);
  std::string body;
  double top = 0;
  for (auto& [numa_node, members] : bands) {
    std::ranges::stable_sort(members, {}, &Device::pci_address);
    const auto gpus = static_cast<double>(std::ranges::count_if(members, &Device::is_gpu));
    const double nics = static_cast<double>(members.size()) - gpus;
    const double height = row * std::max(gpus, nics);
    body += block(0, top, width, height + 30, "#f3f5f8", "") +
            caption(10, top + 17, "start", numa_node ? text("NUMA node {}", *numa_node) : "No NUMA node known");
    std::array<double, 2> placed{};
    for (auto* device : members) {
      device->y = top + 24 + height * (placed.at(device->is_gpu ? 0 : 1)++ + 0.5) / (device->is_gpu ? gpus : nics);
      const double x = device->is_gpu ? 10 : width - 10 - box_width;
      const auto* fill = device->is_gpu ? "#cfe8d2" : "#cfe0f5";
      body += block(x, device->y - 14, box_width, 28, device->is_down ? "#f5d0d0" : fill,
                    text("{} {} {}", device->name, device->detail, device->pci_address));
      body += caption(x + 8, device->y + 4, "start",
                      text("<tspan font-weight=\"bold\">{}</tspan> {}", shortened(device->name, 16),
                           shortened(device->detail, 26)));
    }
    top += height + 38;
  }
  for (const auto& device : devices) body += lines_to_nearest_nics(device, devices);
  return devices.empty() ? "" : svg(width, top, "GPUs and NICs", body);
}

std::string heat_map(const Strings& hosts, const std::vector<MeasuredLink>& links) {
  if (links.empty()) return "";
  constexpr double margin = 130;
  constexpr double bars = 110;
  const double cell = std::min(48.0, 768.0 / static_cast<double>(hosts.size()));
  const double side = cell * static_cast<double>(hosts.size());
  const auto at = [&](std::size_t host) { return margin + cell * static_cast<double>(host); };
  std::vector<double> best(hosts.size(), -1);
  for (const auto& [from, to, rate] : links) {
    for (const auto host : {from, to}) best[host] = std::max(best[host], rate);
  }
  auto sorted = best;
  std::ranges::sort(sorted);
  const double usual = std::max(sorted[sorted.size() / 2], 1.0);

  auto body = block(margin, margin, side, side, "#f3f5f8", "not measured");
  auto worst_last = links;
  std::ranges::sort(worst_last, std::greater(), &MeasuredLink::bits_per_second);
  for (const auto& [from, to, rate] : worst_last) {
    // A bad cell keeps a size that can be seen and pointed at.
    const double size = std::max(cell > 8 ? cell - 1 : cell, rate < usual / 3 ? 7.0 : 0.0);
    const auto tip = text("{} and {}: {}", hosts[from], hosts[to], rate_or_failure(rate));
    for (const auto& [x, y] : {std::pair(from, to), {to, from}})
      body += block(at(x) + (cell - size) / 2, at(y) + (cell - size) / 2, size, size, colour_of(rate, usual), tip);
  }
  const auto every = static_cast<std::size_t>(std::ceil(14 / cell));
  double free_from = 0;
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    const double middle = at(host) + cell / 2 + 4;
    if (host % every == 0) {
      body += caption(margin - 6, middle, "end", shortened(hosts[host], 17));
      body += caption(6 - margin, middle, "start", shortened(hosts[host], 17), R"x(transform="rotate(-90)")x");
    }
    if (best[host] < 0) continue;
    const double length = best[host] == 0 ? bars : std::max(4.0, bars * best[host] / sorted.back());
    body += block(margin + side + 12, at(host), length, std::max(cell - 1, 2.0), colour_of(best[host], usual),
                  text("{}: {}", hosts[host], rate_or_failure(best[host])));
    if ((every > 1 && best[host] >= usual / 3) || middle < free_from) continue;
    body += caption(margin + side + bars + 18, middle, "start",
                    text("{} {}", every > 1 ? shortened(hosts[host], 17) : "", rate_or_failure(best[host])));
    free_from = middle + 12;
  }
  body += caption(margin + side + 12, margin - 8, "start", "Best of each host");
  double x = margin;
  for (const double rate : {usual, usual / 3, usual / 10, 0.0}) {
    body += block(x, margin + side + 16, 14, 14, colour_of(rate, usual), "") +
            caption(x + 20, margin + side + 28, "start", rate_or_failure(rate));
    x += 100;
  }
  return svg(std::max(margin + side + bars + 200, x), margin + side + 40, "Bandwidth between hosts", body);
}

}  // namespace gpulaunch
