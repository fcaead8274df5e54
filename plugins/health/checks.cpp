#include "plugins/health/checks.hpp"

#include <set>

#include "launcher/base/ranges.hpp"
#include "plugins/health/collective.hpp"
#include "plugins/health/transport.hpp"
#include "plugins/libraries/nccl.hpp"
#include "plugins/network/symptoms.hpp"
#include "plugins/tcp_ring/tcp_ring.hpp"

namespace gpulaunch::health {
namespace {

using kernels::RankResult;
using kernels::RankStatus;

constexpr int quick_passes = 2;
constexpr int full_passes = 20;
constexpr std::size_t quick_exchange_block = 256U << 10U;
constexpr std::size_t full_exchange_block = 8U << 20U;

struct RankReport {
  const NodeInfo* node;
  std::string gpu;
  RankResult result;
  std::string nccl_warning;
};

struct CollectiveReport {
  std::vector<RankReport> ranks;
  NcclChoices choices;
  std::vector<NodeChoices> by_node;
};

CollectiveReport gather(const Request& request, const TaskGroup& group) {
  CollectiveReport report;
  for (std::size_t i = 0; i < group.nodes.size(); ++i) {
    const auto& node = request.nodes[group.nodes[i]];
    const auto& answer = group.results[i];
    const auto gpus = facts_of(node).gpus;
    if (answer.outcome != Outcome::ok) {
      const auto status = answer.outcome == Outcome::timed_out ? RankStatus::timed_out : RankStatus::abandoned;
      report.ranks.push_back(
          {&node, gpus.front(), {status, group.tasks[i].value("first_rank", 0), "waiting for the other nodes"}});
      continue;
    }
    const auto result = answer.result.get<CollectiveResult>();
    for (std::size_t gpu = 0; gpu < result.ranks.size(); ++gpu) {
      report.ranks.push_back({&node, gpus.at(gpu), result.ranks[gpu], result.choices.first_warning});
    }
    report.by_node.push_back({node.host, result.choices});
    if (report.choices.network.empty()) report.choices = result.choices;
    for (const auto& transport : result.choices.transports) add_once(report.choices.transports, transport);
  }
  return report;
}

void summarise(const CollectiveReport& report, std::size_t bytes, Assessment& assessment) {
  const auto ranks = static_cast<double>(report.ranks.size());
  // The rank that arrives last waits for nobody, so its time is the collective's own.
  const double seconds =
      std::ranges::min(collect(report.ranks, [](const RankReport& rank) { return rank.result.seconds; }));
  const double bus_bandwidth = static_cast<double>(bytes) / seconds * 2 * (ranks - 1) / ranks / 1e9;
  const bool checked =
      std::ranges::all_of(report.ranks, [](const RankReport& rank) { return rank.result.unchecked.empty(); });
  const auto version =
      libraries::nccl_release_text(libraries::nccl_release_of_code(report.ranks.front().result.nccl_version));
  const auto& choices = report.choices;
  const auto transports = collect(choices.transports, [&](const std::string& name) {
    return name == "NET/Socket" ? text("{} on {}", name, join(choices.socket_interfaces, ",")) : name;
  });
  assessment.summary = text("NCCL {} all-reduce on {}, {}", version, counted(std::ssize(report.ranks), "rank"),
                            checked ? "every element right" : "values not checked");
  if (ranks > 1)
    assessment.summary += text("; via {}; bus bandwidth {:.3g} GB/s", join(transports, " and "), bus_bandwidth);
  assessment.details = {{"test", "nccl_all_reduce"},
                        {"ranks", report.ranks.size()},
                        {"bytes", bytes},
                        {"values_checked", checked},
                        {"nccl_version", version},
                        {"nccl", facts_of(*report.ranks.front().node).nccl},
                        {"network", choices.network},
                        {"transports", choices.transports},
                        {"bootstrap_interface", choices.bootstrap_interface},
                        {"socket_interfaces", choices.socket_interfaces},
                        {"rdma_ports", choices.rdma_ports},
                        {"gpudirect", uses_gpudirect(choices)},
                        {"bus_gigabytes_per_second", bus_bandwidth}};
}

Finding collective_error(const RankReport& rank, bool on_every_rank, Severity severity) {
  const auto said = rank.nccl_warning.empty() ? "" : ". NCCL says: " + rank.nccl_warning;
  // An error that NCCL blames on a shortage of memory is a busy GPU's.
  if (contains(said, "out of memory")) {
    return {"health.collective_skipped", Severity::skipped, "the NCCL check: a GPU's memory is in use", "",
            rank.node->host};
  }
  const auto symptom = network::explain_symptom(rank.nccl_warning);
  return {
      "health.collective_failed", severity,
      text("the NCCL check failed on {}: {}{}",
           on_every_rank ? "every rank" : text("rank {} ({})", rank.result.rank, rank.gpu), rank.result.problem, said),
      symptom ? text("most likely, {}: {}", symptom->message, symptom->fix)
              : "training would fail in the same way. `gpulaunch doctor` shows the variables in force, and "
                "NCCL_DEBUG=INFO with "
                "--check off shows NCCL's own account",
      rank.node->host};
}

void assess_ranks(const Request& request, const CollectiveReport& report, Assessment& assessment) {
  const auto any_is = [&](RankStatus status) {
    return std::ranges::any_of(report.ranks, [&](const RankReport& rank) { return rank.result.status == status; });
  };
  const bool cause_is_known = any_is(RankStatus::failed) || any_is(RankStatus::unavailable);
  const bool job_communicates = request.nodes.size() > 1 || request.nodes.front().workers > 1;
  const bool all_alike = std::ranges::all_of(
      report.ranks, [&](const RankReport& rank) { return rank.result.problem == report.ranks.front().result.problem; });
  Strings slow;
  for (const auto& rank : report.ranks) {
    const auto& [status, number, problem, unchecked, version, seconds] = rank.result;
    const auto& host = rank.node->host;
    const bool needed = facts_of(*rank.node).needs_cuda && (job_communicates || !problem.starts_with("nccl"));
    if (status == RankStatus::wrong_values) {
      assessment.findings.push_back(
          {"health.wrong_values", Severity::error,
           text("the all-reduce gave rank {} ({}) wrong values: {}", number, rank.gpu, problem),
           "a GPU, a link or this NCCL corrupts data. Do not train on these nodes until it is found", host});
    } else if (status == RankStatus::failed || (status == RankStatus::peer_failed && !cause_is_known)) {
      assessment.findings.push_back(collective_error(rank, all_alike, needed ? Severity::error : Severity::warning));
    } else if (status == RankStatus::unavailable) {
      assessment.findings.push_back(
          {"health.collective_skipped", Severity::skipped, "the NCCL check: " + problem, "", host});
    } else if (status == RankStatus::timed_out && !cause_is_known) {
      add_once(slow, text("{} ({})", host, problem));
    }
    if (!unchecked.empty()) {
      assessment.findings.push_back({"health.values_skipped", Severity::skipped,
                                     "the check of values: our kernels do not load here; " + unchecked,
                                     "build gpulaunch with a CUDA toolkit that is no newer than the driver", host});
    }
  }
  if (slow.empty()) return;
  const bool needed = job_communicates && facts_of(*report.ranks.front().node).needs_cuda;
  assessment.suspicions.push_back(
      {"health.collective_hung", needed ? Severity::error : Severity::warning,
       text("the NCCL check did not finish within {:g} s on {}", request.timeout, abbreviate(slow, 4)),
       "check the firewall and the fabric between those nodes; if they are only slow, raise --check-timeout"});
}

std::size_t collective_bytes(const Request& request) {
  constexpr std::size_t kernel_stride = 16;
  const auto bytes = static_cast<std::size_t>(request.settings.at("megabytes").get<double>() * (1U << 20U));
  return std::max(bytes - bytes % kernel_stride, kernel_stride);
}

}  // namespace

HealthFacts facts_of(const NodeInfo& node) { return node.facts.at("health").get<HealthFacts>(); }

Findings obstacles_to_collective(const std::vector<NodeInfo>& nodes) {
  Findings obstacles;
  std::set<std::pair<std::string, std::string>> taken;
  for (const auto& node : nodes) {
    const auto facts = facts_of(node);
    auto why = facts.why_no_collective;
    for (const auto& gpu : facts.gpus) {
      if (!taken.emplace(facts.nccl_host, gpu).second) {
        why = "nodes on one host would share a GPU, which NCCL refuses; give each its own CUDA_VISIBLE_DEVICES";
      }
    }
    if (!why.empty())
      obstacles.push_back({"health.collective_skipped", Severity::skipped, "the NCCL check: " + why, "", node.host});
  }
  return obstacles;
}

PluginRound collective_round(const Request& request, const Groups& groups) {
  PluginRound round{.exchange = true};
  for (const auto& nodes : groups) {
    std::vector<CollectiveTask> tasks;
    int ranks = 0;
    for (const int node : nodes) {
      const auto facts = facts_of(request.nodes[node]);
      tasks.push_back({.nccl = facts.nccl,
                       .gpus = static_cast<int>(facts.gpus.size()),
                       .first_rank = ranks,
                       .bytes = collective_bytes(request),
                       .passes = request.job.check == CheckLevel::full ? full_passes : quick_passes});
      ranks += tasks.back().gpus;
    }
    for (auto& task : tasks) task.ranks = ranks;
    round.groups.push_back({.nodes = nodes, .tasks = {tasks.begin(), tasks.end()}});
  }
  return round;
}

Assessment assess_collective(const Request& request, const PluginRound& round) {
  Assessment assessment;
  for (const auto& group : round.groups) {
    const auto report = gather(request, group);
    assess_ranks(request, report, assessment);
    if (std::ranges::all_of(report.ranks,
                            [](const RankReport& rank) { return rank.result.status == RankStatus::ok; })) {
      summarise(report, collective_bytes(request), assessment);
      append(assessment.findings, confirm_transport(request, report.by_node));
    }
  }
  return assessment;
}

PluginRound exchange_round(const Request& request, const Groups& groups) {
  PluginRound round{.exchange = true};
  for (const auto& nodes : groups) {
    auto& group = round.groups.emplace_back(TaskGroup{.nodes = nodes});
    for (const int node : nodes) {
      group.tasks.emplace_back(tcp_ring::RingTask{
          .addresses = {request.nodes[node].address},
          .connect_seconds = request.settings.at("connect_timeout").get<double>(),
          .max_block = request.job.check == CheckLevel::full ? full_exchange_block : quick_exchange_block});
    }
  }
  return round;
}

Assessment assess_exchange(const Request& request, const PluginRound& round) {
  Assessment assessment;
  std::uint64_t bytes = 0;
  std::size_t working = 0;
  for (const auto& group : round.groups) {
    for (std::size_t i = 0; i < group.nodes.size(); ++i) {
      const auto& answer = group.results[i];
      // Otherwise a probe broke, which has a finding of its own.
      if (answer.outcome != Outcome::ok || answer.result.empty()) continue;
      const auto link = answer.result.front().get<tcp_ring::Link>();
      const auto& from = request.nodes[group.nodes[i]].host;
      const auto to = text("{} at {}", request.nodes[group.nodes[(i + 1) % group.nodes.size()]].host, link.target);
      bytes += link.bytes;
      working += link.works() ? 1 : 0;
      if (link.wrong_words > 0) {
        assessment.findings.push_back(
            {"health.wrong_values", Severity::error,
             text("data sent to {} arrived damaged: {} of {} words wrong", to, link.wrong_words, link.bytes / 4),
             network::damage_cure, from});
      } else if (!link.works()) {
        assessment.suspicions.push_back(
            {"health.link_dead", Severity::error, text("cannot send to {}: {}", to, link.error),
             "check the route, firewall and MTU between them, and GLOO_SOCKET_IFNAME if you set it", from});
      }
    }
  }
  if (working == request.nodes.size()) {
    assessment.summary = text("TCP exchange around {}, every byte right", counted(std::ssize(request.nodes), "node"));
    assessment.details = {{"test", "tcp_exchange"}, {"nodes", working}, {"bytes", bytes}};
  }
  return assessment;
}

std::vector<Groups> ring_pairs(int nodes) {
  if (nodes == 1) return {{{0}}};
  std::vector<Groups> rounds(nodes == 2 ? 1 : 2 + nodes % 2);
  for (int node = 0; node < (nodes == 2 ? 1 : nodes); ++node) {
    const bool closes_odd_ring = node == nodes - 1 && nodes % 2 == 1;
    rounds[closes_odd_ring ? 2 : node % 2].push_back({node, (node + 1) % nodes});
  }
  return rounds;
}

}  // namespace gpulaunch::health
