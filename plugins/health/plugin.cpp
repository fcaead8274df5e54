#include "plugins/health/plugin.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/inventory/system.hpp"
#include "plugins/cuda_compat/stack.hpp"
#include "plugins/health/collective.hpp"
#include "plugins/health/counters.hpp"
#include "plugins/health/investigation.hpp"
#include "plugins/health/passive.hpp"
#include "plugins/health/trials.hpp"
#include "plugins/tcp_ring/tcp_ring.hpp"

namespace gpulaunch::health {
namespace {

Findings check_passively(const Request& request, const std::vector<Gpu>& gpus, bool needs_cuda) {
  const bool all_visible = !request.env.contains("CUDA_VISIBLE_DEVICES") &&
                           request.inventory.driver.nvml_gpus > std::ssize(request.inventory.gpus);
  if (request.job.check == CheckLevel::off || (gpus.empty() && !all_visible)) return {};
  auto findings = judge_readings(read_gpus(gpus, all_visible), request.settings, needs_cuda);
  // The kernel's log counts from the same moment as this clock.
  append(findings, judge_xids(read_xids(), gpus, request.settings, to_seconds(Clock::now().time_since_epoch())));
  return findings;
}

Reply inspect(const Request& request, const Exchange& /*exchange*/) {
  // Worker i is taken to use GPU i.
  auto gpus = request.inventory.gpus;
  gpus.resize(request.job.sysroot.empty() ? std::min<std::size_t>(request.node.workers, gpus.size()) : 0);
  const auto stack = cuda_compat::stack_of(request.node)
                         .value_or(cuda_compat::Stack{.why_no_nccl = "without cuda_compat, the job's NCCL is unknown"});
  const auto host_id = user_setting("NCCL_HOSTID", request.env, request.inventory);
  HealthFacts facts{.gpus = collect(gpus, &Gpu::uuid),
                    .models = collect(gpus, &Gpu::name),
                    .nccl = stack.nccl,
                    .nccl_host = host_id ? host_id->value : request.node.host.substr(0, request.node.host.find('#')),
                    .needs_cuda = stack.needs_cuda,
                    .why_no_collective = stack.why_no_nccl};
  if (std::ranges::any_of(gpus, &Gpu::mig)) facts.why_no_collective = "NCCL does not support MIG";
  if (gpus.empty())
    facts.why_no_collective = request.job.sysroot.empty() ? "no GPU is in use" : "no driver is opened under --sysroot";
  Reply reply;
  reply.findings = check_passively(request, gpus, stack.needs_cuda);
  reply.facts = facts;
  return reply;
}

Reply decide(const Request& request) { return request.phase == Phase::verify ? investigate(request) : Reply(); }

// Gloo takes the first address of its interface. Without one, the rendezvous network is the only one that we know of.
std::optional<std::string> gloo_address(const Request& request) {
  const auto names = split(value_of(request.env, "GLOO_SOCKET_IFNAME"), ',');
  const auto* nic = names.empty() ? nullptr : find_by(request.inventory.nics, &Nic::name, names.front());
  if (nic == nullptr || nic->addresses.front().address.starts_with("fe80:")) return std::nullopt;
  return nic->addresses.front().address;
}

Reply run_test(const Request& request, const Exchange& exchange) {
  if (request.task.contains("gpus")) return run_collective(request.task.get<CollectiveTask>(), request, exchange);
  auto task = request.task.get<tcp_ring::RingTask>();
  if (const auto address = gloo_address(request)) task.addresses = {*address};
  return {.result = tcp_ring::run(task, exchange, Clock::now() + from_seconds(request.timeout))};
}

Reply measure(const Request& request, const Exchange& exchange) {
  auto reply = run_test(request, exchange);
  reply.findings = check_port_counters(request);
  return reply;
}

}  // namespace

BuiltinPlugin plugin() {
  return {"health",
          {{.hook = Hook::inspect, .in_probe = inspect},
           {.hook = Hook::decide, .pure = decide},
           {.hook = Hook::measure, .in_probe = measure}}};
}

}  // namespace gpulaunch::health
