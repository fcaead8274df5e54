#include "plugins/network/user_settings.hpp"

#include "launcher/sdk/values.hpp"

namespace gpulaunch::network {
namespace {

class SettingsCheck {
 public:
  SettingsCheck(const GivenVariables& given, const Inventory& inventory, NetworkFacts& facts)
      : given_(given), inventory_(inventory), facts_(facts), interfaces_(collect(inventory.nics, &Nic::name)) {}

  Findings run() {
    if (facts_.user_chose) check_nccl_interfaces();
    check_nccl_transport();
    check_gloo();
    check_ucx();
    return std::move(findings_);
  }

 private:
  void if_distributed(Finding finding) { facts_.reservations.across_hosts.push_back(std::move(finding)); }
  [[nodiscard]] std::string existing() const { return "this node has " + abbreviate(interfaces_); }

  void check_reach(const std::string& variable, const std::string& interface) {
    const auto* nic = find_by(inventory_.nics, &Nic::name, interface);
    if (nic == nullptr || !nic->loopback) return;
    const Finding finding{
        "network.user_interface_loopback", Severity::warning,
        text("{} selects {}, which no other node can reach", cite(given_, variable), interface),
        given_value(given_, variable).starts_with('^')
            ? "unset it. A list that begins with ^ replaces the library's own exclusions, so it must name lo too"
            : "unset it"};
    if_distributed(variable == "NCCL_SOCKET_IFNAME" ? suspected(finding) : finding);
  }

  void check_nccl_interfaces() {
    const std::string variable = "NCCL_SOCKET_IFNAME";
    if (facts_.nccl_interfaces.empty()) {
      findings_.push_back(suspected({"network.user_interface_missing", Severity::warning,
                                     cite(given_, variable) + " selects no interface, and NCCL will not start",
                                     "unset it, or correct it: " + existing()}));
      return;
    }
    check_reach(variable, facts_.nccl_interfaces.front());
    const auto names = collect(interfaces_, [](const std::string& name) { return Named{name}; });
    if (auto finding = check_prefixes(given_, variable, names)) if_distributed(std::move(*finding));
  }

  void check_nccl_transport() {
    const auto& fabric = facts_.fabric;
    const auto net = lower(given_value(given_, "NCCL_NET"));
    const bool is_there = net == "ib" ? fabric.nccl_would_try : fabric.net_plugin || fabric.platform.ready;
    if (net.empty() || net == "socket" || is_there) return;
    findings_.push_back(suspected(
        {"network.user_transport_missing", Severity::warning,
         text("{} asks for a transport that this node lacks, and NCCL will not start: {}", cite(given_, "NCCL_NET"),
              net == "ib" ? fabric.why_none : "no NCCL network plugin is on the library path"),
         "unset it"}));
  }

  void check_gloo() {
    const std::string variable = "GLOO_SOCKET_IFNAME";
    for (const auto& name : split(given_value(given_, variable), ',')) {
      check_reach(variable, name);
      if (has(interfaces_, name)) continue;
      findings_.push_back(
          {"network.user_interface_missing", Severity::warning,
           text("{} names '{}', which is no interface here, and Gloo will not start", cite(given_, variable), name),
           "unset it, or give whole names without ^ or =: " + existing()});
      break;
    }
  }

  void check_ucx() {
    const std::string variable = "UCX_NET_DEVICES";
    const auto list = given_value(given_, variable);
    const auto ports = collect(facts_.fabric.ports, &RdmaPort::name);
    auto devices = interfaces_;
    for (const auto& port : inventory_.rdma_ports) {
      if (port.active && port.unusable.empty()) devices.push_back(port.name());
    }
    auto selected = devices;
    std::erase_if(selected, [&](const std::string& device) { return !ucx_list_selects(list, device); });
    const auto rules_out_rdma = [&](const std::string& name, Severity severity) {
      if_distributed({"network.user_ucx_over_tcp", severity,
                      text("{} holds UCX to TCP, although this node has {}. NCCL does not read it", cite(given_, name),
                           abbreviate(ports)),
                      "unset it, if the job uses UCX and you did not mean that"});
    };
    if (selected.empty() && !list.empty()) {
      if_distributed(
          {"network.user_interface_missing", Severity::warning,
           cite(given_, variable) + " selects no device, and UCX will reach no other node",
           "unset it, or give whole names, an RDMA device's with its port: this node has " + abbreviate(devices)});
    } else if (selected.size() == 1 && !list.empty()) {
      check_reach(variable, selected.front());
    }
    if (ports.empty() || selected.empty()) return;
    if (!ucx_transports_allow_rdma(given_value(given_, "UCX_TLS"))) {
      // Several clouds do this on purpose, and then name an interface to go with it.
      rules_out_rdma("UCX_TLS", Severity::note);
    } else if (std::ranges::all_of(selected, [&](const std::string& device) { return has(interfaces_, device); })) {
      rules_out_rdma(variable, Severity::warning);
    }
    for (const auto& entry : split(list, ',')) {
      if (!entry.starts_with('^') && find_by(inventory_.rdma_ports, &RdmaPort::device, entry) == nullptr) continue;
      if_distributed({"network.user_interface_missing", Severity::warning,
                      text("{} has '{}', which selects nothing before UCX 1.21", cite(given_, variable), entry),
                      "unset it, or name each device with its port, as in " + ports.front()});
      break;
    }
  }

  const GivenVariables& given_;
  const Inventory& inventory_;
  NetworkFacts& facts_;
  Strings interfaces_;
  Findings findings_;
};

}  // namespace

Findings check_user_settings(const GivenVariables& given, const Inventory& inventory, NetworkFacts& facts) {
  return SettingsCheck(given, inventory, facts).run();
}

std::optional<Finding> check_prefixes(const GivenVariables& given, const std::string& variable,
                                      const std::vector<Named>& names) {
  const auto list = given_value(given, variable);
  const auto extra = collect(nccl_list_overreach(list, names),
                             [](const auto& entry) { return text("{} also matches {}", entry.first, entry.second); });
  if (extra.empty()) return std::nullopt;
  const auto marks = list.starts_with('^') ? 1 : 0;
  return Finding{
      "network.user_matches_too_much", Severity::warning,
      text("{} is a list of prefixes, so {}", cite(given, variable), abbreviate(extra, 4)),
      text("unset it, or ask for whole names: {}={}={}", variable, list.substr(0, marks), list.substr(marks))};
}

}  // namespace gpulaunch::network
