#include "launcher/sdk/values.hpp"
#include "plugins/libs/grammars.hpp"
#include "plugins/network/gids.hpp"
#include "plugins/network/hooks.hpp"
#include "plugins/network/preconditions.hpp"

namespace gpulaunch::network {
namespace {

void set_default(ChangesReply& reply, const std::string& name, const std::string& value, const std::string& why,
                 OnlyIf only_if = OnlyIf::always) {
  reply.changes.push_back({ChangeAction::by_default, name, value, why, only_if});
}

void apply_platform(const Platform& platform, const NetworkPlan& plan, const JobInfo& job, ChangesReply& reply) {
  const auto& transport = plan.transport;
  if (!platform.transport.empty() && !transport.uses_platform_transport) return;
  const bool on_rdma = transport.across_hosts && transport.carrier != Carrier::sockets;
  for (const auto& [name, setting] : platform.variables) {
    // A vendor's script names the plugin that NCCL would take anyway. A profile's own [env] is the site's word.
    const bool only_pins = setting.source.starts_with('/') && lower(setting.value) == lower(platform.transport);
    if (name == "NCCL_NET" && (!on_rdma || (only_pins && !job.require_rdma))) continue;
    if (name.ends_with("_SOCKET_IFNAME") && plan.loopback) continue;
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

void set_transport(const TransportPlan& transport, const JobInfo& job, ChangesReply& reply) {
  if (transport.carrier == Carrier::sockets) {
    set_default(reply, "NCCL_NET", transport.nccl_net, transport.why, OnlyIf::better);
    set_default(reply, "NCCL_IB_DISABLE", "1", transport.why, OnlyIf::better);
  } else if (!transport.nccl_net.empty() && job.require_rdma) {
    set_default(reply, "NCCL_NET", transport.nccl_net, "--require-rdma: NCCL is to stop, rather than fall back to TCP");
  } else if (!transport.nccl_net.empty() && transport.nodes_differ) {
    set_default(reply, "NCCL_NET", transport.nccl_net, "the nodes would otherwise choose different transports",
                OnlyIf::better);
  }
}

// A healthy job is not held up over a port that NCCL would leave idle.
OnlyIf need_for_port_list(const Request& request, const Fabric& fabric, const Strings& used, bool across_hosts) {
  auto need = OnlyIf::always;
  for (const auto& port : request.inventory.rdma_ports) {
    if (!port.active || !port.is_verbs() || has(used, port.name())) continue;
    need = std::max(need, across_hosts && has(fabric.picked, port.name()) ? OnlyIf::better : OnlyIf::failing);
  }
  return need;
}

void set_socket_interfaces(const NodePlan& own, const NetworkPlan& plan, ChangesReply& reply) {
  auto all = own.interfaces;
  append(all, own.passed_over);
  if (!own.passed_over.empty())
    set_default(reply, "NCCL_SOCKET_IFNAME", nccl_exact_list(own.interfaces), plan.why, OnlyIf::better);
  set_default(reply, "NCCL_SOCKET_IFNAME", nccl_exact_list(all),
              own.passed_over.empty() ? plan.why : "NCCL's own choice, but for those that do not reach every node");
  set_default(reply, "GLOO_SOCKET_IFNAME", own.interfaces.front(), plan.why);
}

}  // namespace

ChangesReply configure(const ConfigureRequest& request) {
  const auto* facts = facts_of(request.node);
  if (request.plan.is_null() || facts == nullptr) return {};
  const auto plan = request.plan.get<NetworkPlan>();
  const auto& transport = plan.transport;
  auto own = request.node_plan.get<NodePlan>();
  auto& [interfaces, passed_over, ports] = own;
  const auto& nics = request.inventory.nics;
  const auto* loopback = find_by(nics, &Nic::loopback, true);
  if (plan.loopback && !request.job.reachable) interfaces = {loopback != nullptr ? loopback->name : "lo"};

  ChangesReply reply;
  // Of two defaults the first stands, so the vendor's come before ours.
  apply_platform(facts->fabric.platform, plan, request.job, reply);
  set_transport(transport, request.job, reply);
  steer_gids(request.inventory, facts->fabric, ports, reply);
  append(reply.findings, check_preconditions(request, transport, ports));
  auto devices = collect(ports.used, &ChosenPort::name);
  const auto need = need_for_port_list(request, facts->fabric, devices, transport.across_hosts);
  if (!devices.empty()) set_default(reply, "NCCL_IB_HCA", nccl_exact_list(devices), explain_ports(plan, ports), need);
  if (interfaces.empty()) return reply;

  set_socket_interfaces(own, plan, reply);
  // A list of interfaces alone would take RDMA away from UCX, which also connects jobs to each other.
  if (transport.carrier != Carrier::undecided && !plan.loopback) {
    const auto why = devices.empty() ? plan.why : "the job's RDMA ports, and for TCP, " + plan.why;
    append(devices, interfaces);
    set_default(reply, "UCX_NET_DEVICES", join(devices, ","), why,
                transport.carrier == Carrier::sockets ? OnlyIf::failing : OnlyIf::always);
  }
  const auto* primary = find_by(nics, &Nic::name, interfaces.front());
  if (plan.v6 && primary != nullptr && !contains(primary->addresses.front().address, ":")) {
    set_default(reply, "NCCL_SOCKET_FAMILY", "AF_INET6", text("{} reaches every node only over IPv6", primary->name));
  }
  return reply;
}

}  // namespace gpulaunch::network
