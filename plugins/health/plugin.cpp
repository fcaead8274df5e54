#include "plugins/health/plugin.hpp"

#include "launcher/sdk/machine.hpp"
#include "launcher/sdk/values.hpp"
#include "plugins/health/counters.hpp"
#include "plugins/health/investigation.hpp"
#include "plugins/health/load_watch.hpp"
#include "plugins/health/monitor.hpp"
#include "plugins/health/passive.hpp"
#include "plugins/health/trials.hpp"
#include "plugins/libs/collective.hpp"
#include "plugins/libs/stack.hpp"
#include "plugins/libs/tcp_ring.hpp"

namespace gpulaunch::health {
namespace {

// The kernel's log counts from the same moment as this clock.
double seconds_since_boot() { return to_seconds(Clock::now().time_since_epoch()); }

// With only the GPUs that the workers use.
Request job_of(const Request& request) {
  auto job = narrowed_to_job(request, stack_of(request.node));
  if (!request.job.sysroot.empty()) job.inventory.gpus.clear();
  return job;
}

std::vector<Gpu> only(std::vector<Gpu> gpus, const Strings& uuids) {
  std::erase_if(gpus, [&](const Gpu& gpu) { return !has(uuids, gpu.uuid); });
  return gpus;
}

struct PassiveCheck {
  Findings findings;
  Strings suspects;
};

bool cuda_misses_gpus(const Request& request) {
  return !request.env.contains("CUDA_VISIBLE_DEVICES") &&
         request.inventory.driver.nvml_gpus > std::ssize(request.inventory.gpus);
}

bool has_gpus_to_read(const Request& request, const std::vector<Gpu>& gpus) {
  return request.job.check != CheckLevel::off && (!gpus.empty() || cuda_misses_gpus(request));
}

PassiveCheck check_passively(const Request& request, const std::vector<Gpu>& gpus, bool needs_cuda, double xids_since) {
  if (!has_gpus_to_read(request, gpus)) return {};
  const auto readings = read_gpus(gpus, cuda_misses_gpus(request));
  PassiveCheck check{judge_readings(readings, request.settings, needs_cuda)};
  for (const auto& gpu : readings) {
    if (looks_suspect(gpu.sample)) check.suspects.push_back(gpu.uuid);
  }
  auto xids = read_xids();
  std::erase_if(xids, [&](const Xid& xid) { return xid.seconds_since_boot < xids_since; });
  append(check.findings, judge_xids(xids, gpus, request.settings, seconds_since_boot()));
  return check;
}

// After an attempt, the driver may still be freeing the workers' own.
void ignore_held_memory(Findings& findings) {
  std::erase_if(findings, [](const Finding& finding) { return finding.id == "health.memory_held"; });
}

FindingsReply diagnose(const DiagnoseRequest& request) {
  const auto& facts = facts_of(request.node);
  const auto gpus = job_of(request).inventory.gpus;
  auto passive = check_passively(request, gpus, facts.needs_cuda, facts.inspected_at);
  FindingsReply reply{std::move(passive.findings)};
  ignore_held_memory(reply.findings);
  append(reply.findings, check_clocks_after_work(only(gpus, passive.suspects)));
  return reply;
}

FactsReply inspect(const InspectRequest& request) {
  const auto gpus = job_of(request).inventory.gpus;
  const auto& stack = stack_of(request.node);
  const auto host_id = user_setting("NCCL_HOSTID", request.env, request.inventory);
  HealthFacts facts{.gpus = collect(gpus, &Gpu::uuid),
                    .models = collect(gpus, &Gpu::name),
                    .nccl = stack.nccl,
                    .nccl_host = host_id ? host_id->value : request.node.host.substr(0, request.node.host.find('#')),
                    .needs_cuda = stack.needs_cuda,
                    .why_no_collective = stack.why_no_nccl,
                    .inspected_at = seconds_since_boot(),
                    .untested_gpus = static_cast<int>(request.inventory.gpus.size() - gpus.size())};
  if (std::ranges::any_of(gpus, &Gpu::mig)) facts.why_no_collective = "NCCL does not support MIG";
  if (gpus.empty())
    facts.why_no_collective = request.job.sysroot.empty() ? "no GPU is in use" : "no driver is opened under --sysroot";
  if (request.inventory.amd_gpus > 0) facts.why_no_collective = "the probe has no code for AMD GPUs";
  if (!request.job.nccl) facts.why_no_collective = "--no-nccl was given";
  auto passive = check_passively(request, gpus, stack.needs_cuda, 0);
  if (!gpus.empty()) facts.nvlink_domain = gpus.front().nvlink_domain;
  facts.suspect_gpus = std::move(passive.suspects);
  FactsReply reply;
  reply.findings = std::move(passive.findings);
  if (request.job.restart) ignore_held_memory(reply.findings);
  reply.facts = facts;
  return reply;
}

bool inspect_is_pure(const InspectRequest& request) { return !has_gpus_to_read(request, request.inventory.gpus); }

DecideReply decide(const DecideRequest& request) {
  return request.phase == Phase::verify ? investigate(request) : DecideReply();
}

// Gloo takes the first address of its interface. Without one, the rendezvous network is the only one that we know of.
std::optional<std::string> gloo_address(const Request& request) {
  // The script will replace whatever the variable holds now.
  if (has(request.inventory.script.variables, "GLOO_SOCKET_IFNAME")) return std::nullopt;
  const auto names = split(value_of(request.env, "GLOO_SOCKET_IFNAME"), ',');
  const auto* nic = names.empty() ? nullptr : find_by(request.inventory.nics, &Nic::name, names.front());
  if (nic == nullptr || nic->addresses.front().address.starts_with("fe80:")) return std::nullopt;
  return nic->addresses.front().address;
}

MeasureReply test_gpus(const CollectiveTask& task, const Request& request, const Exchange& exchange) {
  const auto job = job_of(request);
  const auto& gpus = job.inventory.gpus;
  const bool tests_each_gpu = task.first.local.memory_bytes > 0;
  LoadWatch watch(only(gpus, tests_each_gpu ? facts_of(request.node).suspect_gpus : Strings()));
  auto reply = run_collective(task, job, exchange);
  const auto ranks = reply.result.get<CollectiveResult>().ranks;
  Strings worked;
  for (std::size_t place = 0; place < ranks.size(); ++place) {
    if (ranks[place].local.memory_bytes > 0) worked.push_back(gpus.at(place).uuid);
  }
  append(reply.findings, watch.finish(worked));
  return reply;
}

MeasureReply run_test(const MeasureRequest& request, const Exchange& exchange) {
  if (request.task.contains("gpus")) return test_gpus(request.task.get<CollectiveTask>(), request, exchange);
  auto task = request.task.get<tcp_ring::RingTask>();
  if (const auto address = gloo_address(request)) task.addresses = {*address};
  return {.result = tcp_ring::run(task, exchange, Clock::now() + from_seconds(request.timeout))};
}

MeasureReply measure(const MeasureRequest& request, const Exchange& exchange) {
  auto reply = run_test(request, exchange);
  append(reply.findings, check_port_counters(request));
  return reply;
}

void monitor(const MonitorRequest& request, const Publish& publish) {
  monitor_gpus(job_of(request).inventory.gpus, request.settings, publish);
}

bool needs_monitor(const MonitorRequest& request) { return !request.inventory.gpus.empty(); }

}  // namespace

BuiltinPlugin plugin() {
  return {.name = "health",
          .inspect = inspect,
          .measure = measure,
          .diagnose = diagnose,
          .monitor = monitor,
          .decide = decide,
          .inspect_is_pure = inspect_is_pure,
          .needs_monitor = needs_monitor};
}

}  // namespace gpulaunch::health
