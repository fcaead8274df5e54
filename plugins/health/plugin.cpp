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

// The kernel's log counts from the same moment as this clock.
double seconds_since_boot() { return to_seconds(Clock::now().time_since_epoch()); }

// Worker i is taken to use GPU i.
std::vector<Gpu> workers_gpus(const Request& request) {
  auto gpus = request.inventory.gpus;
  gpus.resize(request.job.sysroot.empty() ? std::min<std::size_t>(request.node.workers, gpus.size()) : 0);
  return gpus;
}

Findings check_passively(const Request& request, bool needs_cuda, double xids_since) {
  const auto gpus = workers_gpus(request);
  const bool all_visible = !request.env.contains("CUDA_VISIBLE_DEVICES") &&
                           request.inventory.driver.nvml_gpus > std::ssize(request.inventory.gpus);
  if (request.job.check == CheckLevel::off || (gpus.empty() && !all_visible)) return {};
  auto findings = judge_readings(read_gpus(gpus, all_visible), request.settings, needs_cuda);
  auto xids = read_xids();
  std::erase_if(xids, [&](const Xid& xid) { return xid.seconds_since_boot < xids_since; });
  append(findings, judge_xids(xids, gpus, request.settings, seconds_since_boot()));
  return findings;
}

Reply diagnose(const Request& request, const Exchange& /*exchange*/) {
  const auto& facts = facts_of(request.node);
  Reply reply;
  reply.findings = check_passively(request, facts.needs_cuda, facts.inspected_at);
  // The driver may still be freeing the workers' own.
  std::erase_if(reply.findings, [](const Finding& finding) { return finding.id == "health.memory_held"; });
  return reply;
}

Reply inspect(const Request& request, const Exchange& /*exchange*/) {
  const auto gpus = workers_gpus(request);
  const auto& stack = cuda_compat::stack_of(request.node);
  const auto host_id = user_setting("NCCL_HOSTID", request.env, request.inventory);
  HealthFacts facts{.gpus = collect(gpus, &Gpu::uuid),
                    .models = collect(gpus, &Gpu::name),
                    .nccl = stack.nccl,
                    .nccl_host = host_id ? host_id->value : request.node.host.substr(0, request.node.host.find('#')),
                    .needs_cuda = stack.needs_cuda,
                    .why_no_collective = stack.why_no_nccl,
                    .inspected_at = seconds_since_boot()};
  if (std::ranges::any_of(gpus, &Gpu::mig)) facts.why_no_collective = "NCCL does not support MIG";
  if (gpus.empty())
    facts.why_no_collective = request.job.sysroot.empty() ? "no GPU is in use" : "no driver is opened under --sysroot";
  Reply reply;
  reply.findings = check_passively(request, stack.needs_cuda, 0);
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
           {.hook = Hook::measure, .in_probe = measure},
           {.hook = Hook::diagnose, .in_probe = diagnose}}};
}

}  // namespace gpulaunch::health
