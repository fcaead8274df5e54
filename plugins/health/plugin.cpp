#include "plugins/health/plugin.hpp"

#include <numeric>
#include <span>

#include "launcher/base/ranges.hpp"
#include "launcher/inventory/system.hpp"
#include "plugins/cuda_compat/stack.hpp"
#include "plugins/health/checks.hpp"
#include "plugins/health/collective.hpp"
#include "plugins/health/counters.hpp"
#include "plugins/libraries/nccl.hpp"
#include "plugins/tcp_ring/tcp_ring.hpp"

namespace gpulaunch::health {
namespace {

Reply inspect(const Request& request) {
  const auto& gpus = request.inventory.gpus;
  const auto stack = cuda_compat::stack_of(request.node)
                         .value_or(cuda_compat::Stack{.why_no_nccl = "without cuda_compat, the job's NCCL is unknown"});
  const auto host_id = user_setting("NCCL_HOSTID", request.env, request.inventory);
  HealthFacts facts{.nccl = stack.nccl,
                    .nccl_host = host_id ? host_id->value : request.node.host.substr(0, request.node.host.find('#')),
                    .needs_cuda = stack.needs_cuda,
                    .why_no_collective = stack.why_no_nccl};
  // Worker i is taken to use GPU i.
  for (int i = 0; i < std::min<std::int64_t>(request.node.workers, std::ssize(gpus)); ++i) {
    facts.gpus.push_back(gpus[i].uuid);
    if (gpus[i].mig) facts.why_no_collective = "NCCL does not support MIG";
  }
  if (!request.job.sysroot.empty()) facts.why_no_collective = "no driver is opened under --sysroot";
  if (gpus.empty()) facts.why_no_collective = "no GPU is in use";
  return {.facts = facts};
}

bool is_collective(const PluginRound& round) { return round.groups.front().tasks.front().contains("nccl"); }

Assessment assess(const Request& request, const PluginRound& round) {
  return is_collective(round) ? assess_collective(request, round) : assess_exchange(request, round);
}

// The whole job first. What only looks like a fault there must show again between two nodes before it stops a launch.
Reply conclude(const Request& request, std::span<const PluginRound> rounds) {
  auto whole = assess(request, rounds.front());
  if (whole.suspicions.empty() || find_by(whole.findings, &Finding::severity, Severity::error) != nullptr) {
    return {.findings = whole.findings, .summary = whole.summary, .details = whole.details};
  }
  if (rounds.size() > 1) {
    auto pairs = assess(request, rounds.back());
    append(pairs.findings, pairs.suspicions);
    std::erase_if(pairs.findings, [](const Finding& finding) { return finding.severity == Severity::skipped; });
    if (!pairs.findings.empty()) return {.findings = pairs.findings};
  }
  const auto schedule = ring_pairs(static_cast<int>(request.nodes.size()));
  if (rounds.size() <= schedule.size()) {
    return {.round = (is_collective(rounds.front()) ? collective_round : exchange_round)(request,
                                                                                         schedule[rounds.size() - 1])};
  }
  for (auto& suspicion : whole.suspicions) {
    suspicion.severity = Severity::warning;
    suspicion.message += ". Tests in pairs did not repeat it";
  }
  return {.findings = whole.suspicions};
}

Reply decide(const Request& request) {
  if (request.phase != Phase::verify) return {};
  Groups whole_job(1, std::vector<int>(request.nodes.size()));
  std::iota(whole_job.front().begin(), whole_job.front().end(), 0);
  const auto fall_back = [&](Findings skipped) {
    Reply reply{.findings = std::move(skipped)};
    if (request.nodes.size() > 1) reply.round = exchange_round(request, whole_job);
    return reply;
  };
  if (request.rounds.empty()) {
    auto obstacles = obstacles_to_collective(request.nodes);
    return obstacles.empty() ? Reply{.round = collective_round(request, whole_job)} : fall_back(std::move(obstacles));
  }
  const auto& rounds = request.rounds;
  const auto current = std::ranges::find(rounds, is_collective(rounds.back()), is_collective);
  auto reply = conclude(request, {current, rounds.end()});
  // A busy GPU or an NCCL that does not load shows only once the collective is tried.
  const bool was_skipped =
      is_collective(rounds.back()) && !reply.round && reply.summary.empty() &&
      std::ranges::all_of(reply.findings, [](const Finding& f) { return f.severity == Severity::skipped; });
  return was_skipped ? fall_back(std::move(reply.findings)) : reply;
}

// Gloo takes the first address of its interface. Without one, the rendezvous network is the only one that we know of.
std::optional<std::string> gloo_address(const Request& request) {
  const auto names = split(value_of(request.env, "GLOO_SOCKET_IFNAME"), ',');
  const auto* nic = names.empty() ? nullptr : find_by(request.inventory.nics, &Nic::name, names.front());
  if (nic == nullptr || nic->addresses.front().address.starts_with("fe80:")) return std::nullopt;
  return nic->addresses.front().address;
}

Reply run_test(const Request& request, const Exchange& exchange) {
  if (request.task.contains("nccl")) {
    auto task = request.task.get<CollectiveTask>();
    // A platform's directory, put first since the node was inspected, may have an NCCL of its own.
    if (const auto nccl = libraries::find_nccl(request.inventory.python, request.env);
        !nccl.built_in && !nccl.path.empty())
      task.nccl = nccl.path;
    return run_collective(task, request, exchange);
  }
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
          {{.hook = Hook::inspect, .pure = inspect},
           {.hook = Hook::decide, .pure = decide},
           {.hook = Hook::measure, .in_probe = measure}}};
}

}  // namespace gpulaunch::health
