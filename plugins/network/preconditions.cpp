#include "plugins/network/preconditions.hpp"

#include "launcher/sdk/machine.hpp"
#include "launcher/sdk/values.hpp"
#include "plugins/libs/nccl_symptoms.hpp"

namespace gpulaunch::network {
namespace {

// NCCL pins about 10 MB for each connection, and a rank has dozens. A small transfer does not show the limit.
constexpr std::uint64_t enough_memlock = 512U << 20U;
constexpr std::uint64_t enough_shm = 1'000'000'000;

std::string describe_size(std::uint64_t bytes) {
  return bytes < (1U << 20U) ? text("{} KiB", bytes >> 10U) : text("{} MiB", bytes >> 20U);
}

std::string users_value(const Request& request, const std::string& name) {
  return upper(user_setting(name, request.env, request.inventory).value_or(UserSetting()).value);
}

Findings check_memlock(const Request& request) {
  const auto limit = request.inventory.limits.memlock_bytes;
  if (!limit || *limit >= enough_memlock) return {};
  return {
      proven({"network.memlock_low", request.job.require_rdma ? Severity::error : Severity::warning,
              text("the workers may lock only {} of memory, even at the hard memlock limit, and RDMA needs far more",
                   describe_size(*limit)),
              memlock_cure})};
}

Findings check_shm(const Request& request) {
  const auto room = request.inventory.limits.free_shm_bytes;
  if (!room || *room >= enough_shm || request.node.workers < 2 || users_value(request, "NCCL_SHM_DISABLE") == "1")
    return {};
  return {{"network.shm_small", Severity::warning,
           text("/dev/shm has {} free, and NCCL and data loaders can need 1 GB or more for {} workers",
                describe_size(*room), request.node.workers),
           shm_cure}};
}

Findings check_gpudirect(const Request& request, const HostPorts& ports) {
  const auto& inventory = request.inventory;
  if (has(Strings{"0", "LOC"}, users_value(request, "NCCL_NET_GDR_LEVEL"))) return {};
  Strings redirecting;
  bool any_near = false;
  for (const auto& gpu : inventory.gpus) {
    for (const auto& chosen : ports.used) {
      const auto* port = find_by(inventory.rdma_ports, &RdmaPort::name, chosen.name);
      const auto* one = find_by(inventory.pci, &PciDevice::address, gpu.pci_address);
      const auto* other = port != nullptr ? find_by(inventory.pci, &PciDevice::address, port->pci_address) : nullptr;
      if (one == nullptr || other == nullptr || pci_distance(*one, *other) > PciDistance::several_switches) continue;
      any_near = true;
      for (const auto& bridge : redirecting_bridges_between(*one, *other)) add_once(redirecting, bridge);
    }
  }
  Findings findings;
  // A virtual machine needs ACS.
  if (!redirecting.empty() && !inventory.machine.is_virtual) {
    findings.push_back({"network.acs_enabled", Severity::warning,
                        text("ACS is on at {}, between a GPU and its NIC, so GPUDirect RDMA will be slow or fail",
                             abbreviate(redirecting, 4)),
                        acs_cure});
  }
  const auto& nvidia = inventory.nvidia;
  if (!nvidia.module_version.empty() && !nvidia.peer_memory && !nvidia.open_module) {
    findings.push_back(
        {"network.gpudirect_unavailable", any_near ? Severity::warning : Severity::note,
         "RDMA cannot reach GPU memory, so data is copied through the host's: nvidia-peermem is not loaded, and "
         "DMA-BUF needs NVIDIA's open kernel module",
         "modprobe nvidia-peermem on the host, or install the open kernel module"});
  }
  return findings;
}

}  // namespace

Findings check_preconditions(const Request& request, const TransportPlan& plan, const HostPorts& ports) {
  // A run without GPUs does without NCCL. The doctor is also asked where the GPUs are not.
  const bool for_nccl = !request.inventory.gpus.empty() || request.job.command != Mode::run || request.job.require_rdma;
  if (!for_nccl) return {};
  auto findings = check_shm(request);
  const bool rdma =
      plan.carrier == Carrier::verbs || (plan.carrier == Carrier::vendor && !request.inventory.rdma_ports.empty());
  const bool communicates =
      plan.across_hosts || request.node.workers > 1 || request.job.command != Mode::run || request.job.require_rdma;
  if (rdma && communicates) append(findings, check_memlock(request));
  if (rdma && !request.inventory.gpus.empty() && (plan.across_hosts || request.job.command == Mode::doctor))
    append(findings, check_gpudirect(request, ports));
  return findings;
}

}  // namespace gpulaunch::network
