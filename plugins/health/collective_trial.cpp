#include <cmath>
#include <set>
#include <unordered_map>

#include "launcher/sdk/values.hpp"
#include "plugins/health/gpu_figures.hpp"
#include "plugins/health/transport.hpp"
#include "plugins/libs/collective.hpp"
#include "plugins/libs/nccl.hpp"
#include "plugins/libs/nccl_symptoms.hpp"

namespace gpulaunch::health {
namespace {

using kernels::RankStatus;

constexpr int quick_passes = 2;
constexpr int full_passes = 20;
constexpr double share_of_free_memory = 0.9;
constexpr const char* what_was_not_seen =
    "Variables that the job's libraries set for themselves were not seen, so export them. If it uses no NCCL, give "
    "--no-nccl";

std::size_t bytes_of(const DecideRequest& request, const char* megabytes) {
  constexpr std::size_t kernel_stride = 16;
  const auto bytes = static_cast<std::size_t>(request.settings.at(megabytes).get<double>() * (1U << 20U));
  return std::max(bytes - bytes % kernel_stride, kernel_stride);
}

std::vector<kernels::LocalTask> local_tasks(const DecideRequest& request) {
  std::unordered_map<std::string, int> users;
  for (const auto& node : request.nodes) {
    for (const auto& gpu : facts_of(node).gpus) ++users[gpu];
  }
  return collect(request.nodes, [&](const NodeInfo& node) {
    const auto& own = facts_of(node).gpus;
    kernels::LocalTask task{bytes_of(request, "memory_megabytes"),
                            std::max(request.settings.at("matrix_size").get<unsigned>() / 16, 1U) * 16};
    if ((request.job.check != CheckLevel::full && !node.is_remembered) || own.empty()) return task;
    task.share_of_free_memory = share_of_free_memory / users[own.front()];
    task.burn_seconds = request.settings.at("burn_seconds").get<double>();
    return task;
  });
}

// A healthy NCCL can take minutes to start, and longer the more hosts there are. A retry gets as long as the first try.
Timeouts timeouts_for(const DecideRequest& request, Scope scope) {
  const double seconds =
      request.timeout * std::max(1.0, std::log2(static_cast<double>(hosts_of(request.nodes).size())) / 3);
  const double pairs = std::min(request.timeout, request.settings.at("pair_timeout").get<double>());
  return {2 * seconds, scope == Scope::whole_job ? seconds : pairs, 10 * seconds};
}

PluginRound round_with(const Timeouts& timeouts, const char* library) {
  return {.timeout = timeouts.at_most,
          .waiting = text("{} is being checked, and can take minutes to start. It counts as hung after {:g} s without "
                          "progress",
                          library, timeouts.starting)};
}

// 0 where hosts are too few to compare, or do not have equal runs of ranks.
int ranks_on_each_host(const std::vector<NodeInfo>& nodes) {
  const auto hosts = hosts_of(nodes);
  std::set<std::size_t> counts;
  for (const auto& host : hosts) {
    std::size_t ranks = 0;
    for (const int node : host) ranks += facts_of(nodes[node]).gpus.size();
    counts.insert(host.back() - host.front() + 1 == std::ssize(host) ? ranks : 0);
  }
  // Nodes on one machine have no network between them to compare.
  const bool is_local = nodes.front().host.ends_with("#0") || nodes.front().host == nodes.back().host;
  return hosts.size() >= 3 && counts.size() == 1 && !is_local ? static_cast<int>(*counts.begin()) : 0;
}

struct CollectiveReport {
  std::vector<RankReport> ranks;
  NcclChoices choices;
  std::vector<NodeChoices> by_node;
};

CollectiveReport gather(const DecideRequest& request, const TaskGroup& group) {
  CollectiveReport report;
  const auto results = collect_in_parallel(group.results, [](const NodeResult& answer) {
    return answer.outcome == Outcome::ok ? answer.result.get<CollectiveResult>() : CollectiveResult();
  });
  for (std::size_t i = 0; i < group.nodes.size(); ++i) {
    const auto& node = request.nodes[group.nodes[i]];
    const auto& answer = group.results[i];
    const auto& facts = facts_of(node);
    if (answer.outcome != Outcome::ok) {
      const auto status = answer.outcome == Outcome::timed_out ? RankStatus::timed_out : RankStatus::abandoned;
      report.ranks.push_back({&node,
                              facts.gpus.front(),
                              facts.models.front(),
                              {status, group.tasks[i].at("first").value("rank", 0), "waiting for the other nodes"}});
      continue;
    }
    const auto& result = results[i];
    for (std::size_t gpu = 0; gpu < result.ranks.size(); ++gpu)
      report.ranks.push_back({&node, facts.gpus.at(gpu), facts.models.at(gpu), result.ranks[gpu]});
    report.by_node.push_back({node.host, result.choices});
    if (report.choices.network.empty()) report.choices = result.choices;
    for (const auto& transport : result.choices.transports) add_once(report.choices.transports, transport);
  }
  return report;
}

// The rank that arrives last waits for nobody, so its time is the collective's own.
template <class Seconds>
double least_of(const CollectiveReport& report, Seconds seconds_of) {
  return std::ranges::min(collect(report.ranks, [&](const RankReport& rank) { return seconds_of(rank.result); }));
}

Json sweep_details(const CollectiveReport& report) {
  auto details = Json::array();
  auto points = report.ranks.front().result.sweep;
  for (std::size_t place = 0; place < points.size(); ++place) {
    auto& point = points[place];
    point.seconds = least_of(report, [&](const auto& result) { return result.sweep.at(place).seconds; });
    details.emplace_back(point)["bus_gigabytes_per_second"] =
        kernels::bus_bandwidth(point, static_cast<int>(report.ranks.size()));
  }
  return details;
}

void summarise(const DecideRequest& request, const CollectiveReport& report, const kernels::RankTask& task,
               Trial& trial) {
  const double seconds = least_of(report, [](const auto& result) { return result.seconds; });
  const double bus_bandwidth = kernels::bus_bandwidth({"all_reduce", task.bytes, seconds}, task.ranks);
  const bool checked =
      std::ranges::all_of(report.ranks, [](const RankReport& rank) { return rank.result.unchecked.empty(); });
  const auto version =
      libraries::nccl_release_text(libraries::nccl_release_of_code(report.ranks.front().result.nccl_version));
  const auto& choices = report.choices;
  const auto transports = collect(choices.transports, [&](const std::string& name) {
    return name == "NET/Socket" ? text("{} on {}", name, join(choices.socket_interfaces, ",")) : name;
  });
  trial.bits_per_second = 8e9 * bus_bandwidth;
  trial.summary = text("NCCL {} all-reduce on {}, {}", version, counted(task.ranks, "rank"),
                       checked ? "every element right" : "values not checked");
  if (task.ranks > 1)
    trial.summary += text("; via {}; bus bandwidth {:.3g} GB/s", join(transports, " and "), bus_bandwidth);
  trial.details = {{"test", "nccl_all_reduce"},
                   {"ranks", task.ranks},
                   {"bytes", task.bytes},
                   {"values_checked", checked},
                   {"nccl_version", version},
                   {"nccl", task.nccl},
                   {"network", choices.network},
                   {"transports", choices.transports},
                   {"bootstrap_interface", choices.bootstrap_interface},
                   {"socket_interfaces", choices.socket_interfaces},
                   {"rdma_ports", choices.rdma_ports},
                   {"gpudirect", uses_gpudirect(choices)},
                   {"bus_gigabytes_per_second", bus_bandwidth},
                   {"sweep", sweep_details(report)}};
  for (int first = 0; task.neighbour_distance > 0 && first < task.ranks; first += task.neighbour_distance) {
    const auto own = report.ranks.begin() + first;
    const auto rate_of = [](const RankReport& rank) { return rank.result.neighbour_bits_per_second; };
    trial.neighbour_rates.push_back(
        rate_of(*std::ranges::min_element(own, own + task.neighbour_distance, {}, rate_of)));
  }
  if (task.local.memory_bytes == 0) return;
  append(trial.findings, confirm_transport(request, report.by_node));
  hold_to_floor(request, "least_bus_gigabytes_per_second", bus_bandwidth, "the all-reduce's bus bandwidth", "",
                trial.findings);
}

Finding collective_error(const RankReport& rank, bool on_every_rank, Severity severity) {
  const auto& warnings = rank.result.nccl_warnings;
  // The last is often only the consequence of the one before.
  const Strings nearest(warnings.end() - std::min<std::ptrdiff_t>(std::ssize(warnings), 2), warnings.end());
  const auto symptom = explain_nccl_symptom(join(reversed(warnings), "\n"));
  return {"health.collective_failed", severity,
          text("the NCCL check failed on {}: {}{}{}", on_every_rank ? "every rank" : rank.label(), rank.result.problem,
               nearest.empty() ? "" : ". NCCL says: ", join(nearest, "; then: ")),
          text("{}. {}",
               symptom ? text("most likely, {}: {}", symptom->message, symptom->fix)
                       : "`gpulaunch doctor` shows the variables in force, and NCCL_DEBUG=INFO with --check off shows "
                         "NCCL's own account",
               what_was_not_seen),
          rank.node->host};
}

// In a hang every rank waits. The one that is stopped, or alone is behind the others, is the one that they wait for.
const RankReport* find_laggard(const std::vector<RankReport>& ranks) {
  const auto place_of = [](const RankReport& rank) {
    return rank.result.status == RankStatus::timed_out ? std::pair(!rank.result.frozen, rank.result.progress)
                                                       : std::pair(true, INT32_MAX);
  };
  const auto& last = *std::ranges::min_element(ranks, {}, place_of);
  return ranks.size() > 1 && std::ranges::count(ranks, place_of(last), place_of) == 1 ? &last : nullptr;
}

Finding describe_hang(const CollectiveReport& report, double timeout, Severity severity) {
  const double idle =
      std::ranges::max(collect(report.ranks, [](const RankReport& rank) { return rank.result.idle_seconds; }));
  const auto lead = text("the NCCL check made no progress for {:.0f} s", idle > 0 ? idle : timeout);
  const auto hang = [&](const std::string& where, const char* cure, const std::string& host) {
    return Finding{"health.collective_hung", severity, lead + where,
                   text("{}; if it is only slow, raise --check-timeout. {}", cure, what_was_not_seen), host};
  };
  if (const auto* laggard = find_laggard(report.ranks)) {
    return hang(text(": {} {} {}, and the others waited for it", laggard->label(),
                     laggard->result.frozen ? "froze" : "got stuck", laggard->result.problem),
                "check that GPU with nvidia-smi, and the kernel log", laggard->node->host);
  }
  Strings slow;
  std::set<std::string> machines;
  for (const auto& rank : report.ranks) {
    machines.insert(rank.node->host.substr(0, rank.node->host.find('#')));
    if (rank.result.status == RankStatus::timed_out &&
        (slow.empty() || !slow.back().starts_with(rank.node->host + " ")))
      slow.push_back(text("{} ({})", rank.node->host, rank.result.problem));
  }
  return hang(" on " + abbreviate(slow, 4),
              machines.size() == 1 ? "the IOMMU or ACS often blocks traffic between a host's GPUs: turn them off, or "
                                     "set NCCL_P2P_DISABLE=1"
                                   : "check the firewall and the fabric between those nodes",
              "");
}

void read_failures(const DecideRequest& request, const CollectiveReport& report, double timeout, Trial& trial) {
  const auto any_is = [&](RankStatus status) {
    return std::ranges::any_of(report.ranks, [&](const RankReport& rank) { return rank.result.status == status; });
  };
  const bool cause_is_known =
      any_is(RankStatus::failed) || any_is(RankStatus::gpu_failed) || any_is(RankStatus::unavailable);
  const bool job_communicates = request.nodes.size() > 1 || request.nodes.front().workers > 1;
  const bool all_alike = std::ranges::all_of(
      report.ranks, [&](const RankReport& rank) { return rank.result.problem == report.ranks.front().result.problem; });
  for (const auto& rank : report.ranks) {
    const auto status = rank.result.status;
    if (status == RankStatus::ok) continue;
    const auto& host = rank.node->host;
    const bool needed = facts_of(*rank.node).needs_cuda && (job_communicates || status == RankStatus::gpu_failed);
    if (status == RankStatus::wrong_values) {
      trial.suspicions.push_back(
          proven({"health.wrong_values", Severity::error,
                  text("NCCL gave {} wrong values: {}", rank.label(), rank.result.problem),
                  "a GPU, a link or this NCCL corrupts data. Do not train on these nodes until it is found", host}));
    } else if (status == RankStatus::gpu_failed || status == RankStatus::failed ||
               (status == RankStatus::peer_failed && !cause_is_known)) {
      const auto finding = collective_error(rank, all_alike, needed ? Severity::error : Severity::warning);
      (status == RankStatus::gpu_failed ? trial.findings : trial.suspicions)
          .push_back(job_communicates ? suspected(finding) : finding);
    } else if (status == RankStatus::unavailable) {
      trial.findings.push_back(
          {"health.collective_skipped", Severity::skipped, "the NCCL check: " + rank.result.problem, "", host});
    }
  }
  trial.timeouts_only = trial.suspicions.empty();
  trial.skipped = find_by(trial.findings, &Finding::id, "health.collective_skipped") != nullptr;
  if (!any_is(RankStatus::timed_out) || cause_is_known) return;
  const bool needed = job_communicates && facts_of(*report.ranks.front().node).needs_cuda;
  const auto hang = describe_hang(report, timeout, needed ? Severity::error : Severity::warning);
  trial.suspicions.push_back(job_communicates ? suspected(hang) : hang);
}

}  // namespace

Findings obstacles_to_collective(const std::vector<NodeInfo>& nodes) {
  Findings obstacles;
  std::set<std::pair<std::string_view, std::string_view>> taken;
  for (const auto& node : nodes) {
    const auto& facts = facts_of(node);
    auto why = facts.why_no_collective;
    for (const auto& gpu : facts.gpus) {
      if (!taken.emplace(facts.nccl_host, gpu).second)
        why = "nodes on one host would share a GPU, which NCCL refuses; give each its own CUDA_VISIBLE_DEVICES";
    }
    if (!why.empty())
      obstacles.push_back({"health.collective_skipped", Severity::skipped, "the NCCL check: " + why, "", node.host});
  }
  return obstacles;
}

PluginRound collective_round(const DecideRequest& request, const Groups& groups, Scope scope) {
  const bool whole = scope == Scope::whole_job;
  const bool full = whole && request.job.check == CheckLevel::full;
  const auto local = whole ? local_tasks(request) : std::vector<kernels::LocalTask>(request.nodes.size());
  kernels::RankTask common{.bytes = bytes_of(request, full ? "full_megabytes" : "megabytes"),
                           .passes = full ? full_passes : quick_passes + (whole ? 0 : 2),
                           .neighbour_distance = whole ? ranks_on_each_host(request.nodes) : 0,
                           .sweep = full,
                           .sweep_seconds = full ? request.timeout / 4 : 0};
  const auto timeouts = timeouts_for(request, scope);
  auto round = round_with(timeouts, "NCCL");
  round.exchange = true;
  for (const auto& nodes : groups) {
    std::vector<CollectiveTask> tasks;
    common.rank = 0;
    for (const int node : nodes) {
      const auto& facts = facts_of(request.nodes[node]);
      auto& task = tasks.emplace_back(CollectiveTask{static_cast<int>(facts.gpus.size()), common, timeouts});
      task.first.nccl = facts.nccl;
      task.first.local = local[node];
      common.rank += task.gpus;
    }
    for (auto& task : tasks) task.first.ranks = common.rank;
    round.groups.push_back(
        {.nodes = nodes, .tasks = collect_in_parallel(tasks, [](const CollectiveTask& task) { return Json(task); })});
  }
  return round;
}

std::optional<PluginRound> local_round(const DecideRequest& request) {
  const auto local = local_tasks(request);
  const auto timeouts = timeouts_for(request, Scope::whole_job);
  auto round = round_with(timeouts, "CUDA");
  auto& group = round.groups.emplace_back();
  int rank = 0;
  for (int node = 0; node < std::ssize(request.nodes); ++node) {
    const auto gpus = static_cast<int>(facts_of(request.nodes[node]).gpus.size());
    if (gpus == 0) continue;
    group.nodes.push_back(node);
    group.tasks.emplace_back(
        CollectiveTask{gpus, {.rank = std::exchange(rank, rank + gpus), .local = local[node]}, timeouts});
  }
  return group.nodes.empty() ? std::nullopt : std::optional(round);
}

Trial read_collective(const DecideRequest& request, const TaskGroup& group, double timeout) {
  Trial trial;
  const auto report = gather(request, group);
  const auto task = group.tasks.front().get<CollectiveTask>().first;
  trial.findings = judge_gpus(request, report.ranks);
  read_failures(request, report, timeout, trial);
  if (!std::ranges::all_of(report.ranks, [](const RankReport& rank) { return rank.result.status == RankStatus::ok; }))
    return trial;
  trial.details = {{"test", "gpus_alone"}};
  if (!task.nccl.empty()) summarise(request, report, task, trial);
  if (const auto gpus = summarise_gpus(report.ranks); !gpus.empty())
    trial.summary += (trial.summary.empty() ? "" : "; ") + gpus;
  trial.details["gpus"] = gpu_details(request, report.ranks);
  int untested = 0;
  for (const int node : group.nodes) untested += facts_of(request.nodes[node]).untested_gpus;
  trial.details["untested_gpus"] = untested;
  if (untested > 0 && !trial.summary.empty()) trial.summary += text("; {} not tested", counted(untested, "other GPU"));
  return trial;
}

}  // namespace gpulaunch::health
