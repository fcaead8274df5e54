#include "launcher/base/ranges.hpp"
#include "plugins/network/gids.hpp"
#include "plugins/network/grammars.hpp"
#include "plugins/network/hooks.hpp"
#include "plugins/network/preconditions.hpp"

namespace gpulaunch::network {
namespace {

void set_default(Reply& reply, const std::string& name, const std::string& value, const std::string& why) {
  reply.changes.push_back({ChangeAction::by_default, name, value, why});
}

void apply_platform(const Platform& platform, const NetworkPlan& plan, Reply& reply) {
  const auto& transport = plan.transport;
  if (!platform.transport.empty() && !transport.uses_platform_transport) return;
  const bool on_rdma = transport.across_hosts && transport.carrier != Carrier::sockets;
  for (const auto& [name, setting] : platform.variables) {
    if ((name == "NCCL_NET" && !on_rdma) || (name.ends_with("_SOCKET_IFNAME") && plan.loopback)) continue;
    set_default(reply, name, setting.value, "from " + setting.source);
  }
  const auto why = text("the libraries of {}", platform.title.empty() ? platform.name : platform.title);
  for (const auto& directory : reversed(platform.library_path))
    reply.changes.push_back({ChangeAction::prepend, "LD_LIBRARY_PATH", directory, why});
  if (platform.library_path.empty()) return;
  reply.findings.push_back(
      {"network.library_path_extended", Severity::note,
       text("put {} first on the workers' library path, for {}", join(platform.library_path, " and "), why)});
}

std::string explain_ports(const NetworkPlan& plan, const HostPorts& ports) {
  const auto others =
      collect(ports.left_out, [](const auto& entry) { return text("{} ({})", entry.first, entry.second); });
  return text("the fastest usable {} ports; {}{}", plan.link_layer == "Ethernet" ? "RoCE" : plan.link_layer,
              plan.transport.why, others.empty() ? "" : "; left out: " + abbreviate(others, 4));
}

void set_transport(const TransportPlan& transport, Reply& reply) {
  if (transport.carrier == Carrier::sockets) {
    set_default(reply, "NCCL_NET", transport.nccl_net, transport.why);
    set_default(reply, "NCCL_IB_DISABLE", "1", transport.why);
  } else if (!transport.nccl_net.empty()) {
    set_default(reply, "NCCL_NET", transport.nccl_net,
                "so that NCCL stops, rather than fall back to TCP without a word");
  }
}

}  // namespace

Reply configure(const Request& request) {
  const auto* facts = facts_of(request.node);
  if (request.plan.is_null() || facts == nullptr) return {};
  const auto plan = request.plan.get<NetworkPlan>();
  auto [interfaces, ports] = request.node_plan.get<NodePlan>();
  const auto& nics = request.inventory.nics;
  const auto* loopback = find_by(nics, &Nic::loopback, true);
  if (plan.loopback) interfaces = {loopback != nullptr ? loopback->name : "lo"};

  Reply reply;
  // Of two defaults the first stands, so the vendor's come before ours.
  apply_platform(facts->fabric.platform, plan, reply);
  set_transport(plan.transport, reply);
  steer_gids(request.inventory, facts->fabric, ports, reply);
  append(reply.findings, check_preconditions(request, plan.transport, ports));
  auto devices = collect(ports.used, &ChosenPort::name);
  if (!devices.empty()) set_default(reply, "NCCL_IB_HCA", nccl_exact_list(devices), explain_ports(plan, ports));
  if (interfaces.empty()) return reply;

  set_default(reply, "NCCL_SOCKET_IFNAME", nccl_exact_list(interfaces), plan.why);
  set_default(reply, "GLOO_SOCKET_IFNAME", interfaces.front(), plan.why);
  // A list of interfaces alone would take RDMA away from UCX.
  if (plan.transport.carrier != Carrier::undecided) {
    const auto why = devices.empty() ? plan.why : "the job's RDMA ports, and for TCP, " + plan.why;
    append(devices, interfaces);
    set_default(reply, "UCX_NET_DEVICES", join(devices, ","), why);
  }
  const auto* primary = find_by(nics, &Nic::name, interfaces.front());
  if (plan.v6 && primary != nullptr && !contains(primary->addresses.front().address, ":")) {
    set_default(reply, "NCCL_SOCKET_FAMILY", "AF_INET6", text("{} reaches every node only over IPv6", primary->name));
  }
  return reply;
}

}  // namespace gpulaunch::network
