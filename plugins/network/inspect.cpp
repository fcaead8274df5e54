#include "launcher/sdk/values.hpp"
#include "plugins/libs/nccl.hpp"
#include "plugins/libs/stack.hpp"
#include "plugins/network/hooks.hpp"
#include "plugins/network/isolated.hpp"
#include "plugins/network/platform.hpp"
#include "plugins/network/ports.hpp"
#include "plugins/network/ucx.hpp"
#include "plugins/network/user_settings.hpp"

namespace gpulaunch::network {
namespace {

VerbsSurvey ask_verbs(const Request& request) {
  const auto& inventory = request.inventory;
  Strings devices;
  for (const auto& port : inventory.rdma_ports) {
    if (port.active && port.is_verbs() && port.unusable.empty()) add_once(devices, port.device);
  }
  if (inventory.rdma_ports.empty()) return {};
  if (libraries::find_library(verbs_soname, request.env).empty())
    return {missing_verbs_library("it is not on the library path")};
  if (devices.empty() || !request.job.sysroot.empty()) return {};
  const auto answer =
      run_isolated([&](const Exchange& /*none*/) { return Json(survey_verbs(devices, inventory.limits)); }, nullptr,
                   request.timeout / 2);
  // A library that crashes here will do so in the transfer too, which says so.
  return answer.result.is_null() ? VerbsSurvey() : answer.result.get<VerbsSurvey>();
}

void find_nccl_parts(const Request& request, const GivenVariables& given, Fabric& fabric) {
  if (request.inventory.rdma_ports.empty() && !given.contains("NCCL_NET")) return;
  const auto env = with_library_path(repaired_environment(request), fabric.platform);
  const auto job = narrowed_to_job(request, stack_of(request.node));
  const auto nccl = libraries::find_nccl(job.inventory.python, env);
  fabric.net_plugin = std::ranges::any_of(net_plugin_names(given), [&](const std::string& name) {
    return contains(name, "/") ? path_exists(name) : !libraries::find_library(name, env, nccl.path).empty();
  });
  if (std::ranges::any_of(request.inventory.rdma_ports, &RdmaPort::is_roce))
    fabric.nccl_release = libraries::read_nccl_release(nccl);
}

Strings interfaces_of_own_choice(const Fabric& fabric) {
  std::vector<Host> alone(1);
  alone.front().facts.fabric = fabric;
  Strings names;
  for (const auto& used : Rails(alone).choose().used) {
    for (const auto& endpoint : used)
      append(names, endpoint.gid ? Strings{endpoint.gid->netdev} : endpoint.port->netdevs);
  }
  return names;
}

}  // namespace

FactsReply inspect(const InspectRequest& request) {
  const auto& inventory = request.inventory;
  NetworkFacts facts;
  facts.network_id = inventory.network_id;

  // A Kubernetes host has hundreds of veths with only a link-local address. The leader need not hear of them.
  std::ranges::copy_if(inventory.nics, std::back_inserter(facts.nics), [](const Nic& nic) {
    return !nic.loopback &&
           std::ranges::any_of(nic.addresses, [](const auto& entry) { return !entry.address.starts_with("fe80:"); });
  });
  facts.has_ucx = !libraries::find_library(ucx_soname, request.env).empty();

  auto& fabric = facts.fabric;
  fabric.platform = resolve_platform(Tree(request.job.sysroot), request, facts.reservations);
  auto given = users_variables(request);
  std::erase_if(fabric.platform.variables, [&](const auto& entry) { return given.contains(entry.first); });
  given.insert(fabric.platform.variables.begin(), fabric.platform.variables.end());
  fabric.given = given;
  std::erase_if(fabric.given, [](const auto& entry) {
    return !matches_any({"NCCL_IB_*", "NCCL_NET", "NCCL_NET_PLUGIN"}, entry.first);
  });

  const auto interfaces = given_value(given, "NCCL_SOCKET_IFNAME");
  facts.user_chose = interfaces.size() > 1;
  if (facts.user_chose) facts.interfaces_setting = cite(given, "NCCL_SOCKET_IFNAME");
  facts.nccl_interfaces = nccl_interfaces(inventory.nics, interfaces);
  find_nccl_parts(request, given, fabric);
  survey_ports(inventory, ask_verbs(request), fabric, facts.reservations);
  facts.fabric_interfaces = interfaces_of_own_choice(fabric);

  FactsReply reply;
  reply.findings = check_user_settings(given, inventory, facts);
  reply.facts = facts;
  return reply;
}

}  // namespace gpulaunch::network
