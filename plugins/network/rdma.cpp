#include "plugins/network/rdma.hpp"

#include "launcher/base/ranges.hpp"

namespace gpulaunch::network {
namespace {

// Best first. EFA and other ports have neither, and NCCL's own RDMA transport cannot use them.
constexpr std::array link_layers{"InfiniBand", "Ethernet"};

}  // namespace

Strings choose_ports(const std::vector<RdmaPort>& ports, const std::string& link_layer) {
  const auto fits = [&](const RdmaPort& port) {
    return port.active && port.unusable.empty() && port.link_layer == link_layer;
  };
  double top_rate = 0;
  for (const auto& port : ports) top_rate = std::max(top_rate, fits(port) ? port.rate_gbps : 0);
  Strings names;
  for (const auto& port : ports) {
    if (fits(port) && (2 * port.rate_gbps > top_rate || top_rate == 0)) names.push_back(port.name());
  }
  return names;
}

RdmaChoice choose_link_layer(const std::vector<Host>& hosts) {
  RdmaChoice choice;
  for (const std::string layer : link_layers) {
    Strings without;
    for (const auto& host : hosts) {
      if (choose_ports(host.facts.rdma_ports, layer).empty()) without.push_back(host.name);
    }
    if (without.empty()) {
      choice.link_layer = layer;
      return choice;
    }
    if (without.size() == hosts.size()) continue;
    choice.findings.push_back(
        {"network.rdma_not_everywhere", Severity::warning,
         text("some nodes have a usable {} RDMA port, but {} none", layer,
              text("{} {}", abbreviate(without), without.size() == 1 ? "has" : "have")),
         "give those nodes one, or set NCCL_IB_DISABLE=1 on all: NCCL hangs when nodes pick different transports"});
  }
  for (const auto& host : hosts) {
    const auto& ports = host.facts.rdma_ports;
    const auto is_verbs = [](const RdmaPort& port) { return port.active && has(link_layers, port.link_layer); };
    const auto first = std::ranges::find_if(ports, is_verbs);
    const bool any_usable =
        std::ranges::any_of(ports, [&](const RdmaPort& port) { return is_verbs(port) && port.unusable.empty(); });
    if (first == ports.end() || any_usable) continue;
    choice.findings.push_back({"network.rdma_unusable", Severity::warning,
                               text("RDMA port {} is active, but cannot be opened ({}), so traffic goes over TCP",
                                    first->name(), first->unusable),
                               "grant the container its /dev/infiniband devices", host.name});
  }
  return choice;
}

}  // namespace gpulaunch::network
