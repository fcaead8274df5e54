// The ports and interfaces that the job uses, while it runs.

#include <thread>

#include "launcher/sdk/machine.hpp"
#include "plugins/libs/grammars.hpp"
#include "plugins/network/hooks.hpp"

namespace gpulaunch::network {
namespace {

using Counters = std::map<std::string, std::int64_t>;

// A sound link has one of these now and then, so only a burst counts.
constexpr std::array bit_errors{"symbol_error", "rx_crc_errors"};
constexpr std::int64_t burst = 10;

struct LinkState {
  bool is_up = true;
  Counters counters;
};

struct WatchedLink {
  std::string name;
  std::function<LinkState()> read;
};

WatchedLink watch_port(const RdmaPort& port) {
  return {"RDMA port " + port.name(), [port] {
            const auto state = read_attribute(text("/sys/class/infiniband/{}/ports/{}/state", port.device, port.port));
            return LinkState{contains(state, "ACTIVE"), read_error_counters(Tree(), port)};
          }};
}

WatchedLink watch_interface(const std::string& name) {
  return {"interface " + name, [directory = fs::path("/sys/class/net") / name] {
            LinkState state{read_attribute(directory / "carrier") != "0"};
            for (const fs::path counter : {"carrier_down_count", "statistics/rx_crc_errors"}) {
              if (const auto count = parse_integer(read_attribute(directory / counter)))
                state.counters[counter.filename()] = *count;
            }
            return state;
          }};
}

std::vector<WatchedLink> links_in_use(const MonitorRequest& request) {
  std::vector<WatchedLink> links;
  if (request.plan.is_null() || request.node_plan.is_null() || request.plan.get<NetworkPlan>().loopback) return links;
  const auto plan = request.node_plan.get<NodePlan>();
  const auto& inventory = request.inventory;
  const auto chosen = user_setting("NCCL_IB_HCA", request.env, inventory);
  for (const auto& port : inventory.rdma_ports) {
    const bool is_used = chosen ? nccl_list_selects(chosen->value, port.device, port.port)
                                : find_by(plan.ports.used, &ChosenPort::name, port.name()) != nullptr;
    if (is_used && port.active) links.push_back(watch_port(port));
  }
  for (const auto& nic : inventory.nics) {
    if (has(plan.interfaces, nic.name) && !nic.pci_address.empty()) links.push_back(watch_interface(nic.name));
  }
  return links;
}

Counters growth_between(const LinkState& before, const LinkState& now) {
  Counters growth;
  for (const auto& [name, count] : now.counters) {
    const auto earlier = before.counters.find(name);
    if (earlier != before.counters.end() && count > earlier->second) growth[name] = count - earlier->second;
  }
  return growth;
}

void judge_link(const std::string& link, const LinkState& first, const LinkState& last, const LinkState& now,
                MonitorReply& reply) {
  constexpr const char* cable_cure = "check its cable, transceiver and switch port";
  if (last.is_up && !now.is_up)
    reply.findings.push_back({"network.link_down", Severity::warning, link + " has gone down", cable_cure});
  for (const auto& [counter, growth] : growth_between(last, now)) {
    if (now.is_up && growth >= (has(bit_errors, counter) ? burst : 1))
      reply.findings.push_back(
          {"network.link_errors", Severity::warning, text("{} of {} is growing", counter, link), cable_cure});
  }
  auto parts =
      collect(growth_between(first, now), [](const auto& grown) { return text("{} +{}", grown.first, grown.second); });
  if (!now.is_up) parts.emplace_back("down");
  if (!parts.empty()) reply.readings.push_back({"", text("{}: {}", link, join(parts, ", "))});
}

}  // namespace

bool needs_monitor(const MonitorRequest& request) { return !links_in_use(request).empty(); }

void monitor(const MonitorRequest& request, const Publish& publish) {
  const auto links = links_in_use(request);
  const auto read_all = [&] { return collect(links, [](const WatchedLink& link) { return link.read(); }); };
  const auto first = read_all();
  auto last = first;
  // They were up at the checks.
  for (auto& state : last) state.is_up = true;
  for (auto now = first;; last = std::exchange(now, read_all())) {
    MonitorReply reply;
    for (std::size_t place = 0; place < links.size(); ++place)
      judge_link(links[place].name, first[place], last[place], now[place], reply);
    if (reply.readings.empty()) reply.readings.push_back({"", "no link errors"});
    publish(reply);
    std::this_thread::sleep_for(monitor_pause(request.settings));
  }
}

}  // namespace gpulaunch::network
