#include "launcher/sdk/values.hpp"
#include "plugins/health/trials.hpp"
#include "plugins/libs/nccl_symptoms.hpp"
#include "plugins/libs/tcp_ring.hpp"

namespace gpulaunch::health {

PluginRound exchange_round(const DecideRequest& request, const Groups& groups, Scope scope) {
  // The ring only has to raise a suspicion. A pair's figure convicts, so it is the best of more and larger samples.
  const bool thorough = scope == Scope::part || request.job.check == CheckLevel::full ||
                        std::ranges::any_of(request.nodes, &NodeInfo::is_remembered);
  // A path that has just been dead for two rounds gets less time.
  const double timeout = request.settings.at("connect_timeout").get<double>() * (no_network_works(request) ? 0.4 : 1);
  PluginRound round{.exchange = true};
  for (const auto& nodes : groups) {
    auto& group = round.groups.emplace_back(TaskGroup{.nodes = nodes});
    for (const int node : nodes) {
      group.tasks.emplace_back(tcp_ring::RingTask{.addresses = {request.nodes[node].address},
                                                  .connect_seconds = timeout,
                                                  .max_block = thorough ? 4U << 20U : 256U << 10U,
                                                  .samples = thorough ? 5 : 2});
    }
  }
  return round;
}

Trial read_exchange(const DecideRequest& request, const TaskGroup& group) {
  Trial trial;
  std::uint64_t bytes = 0;
  std::vector<double> rates;
  for (std::size_t i = 0; i < group.nodes.size(); ++i) {
    const auto& answer = group.results[i];
    // Otherwise a probe broke, which has a finding of its own.
    if (answer.outcome != Outcome::ok || answer.result.empty()) continue;
    const auto link = answer.result.front().get<tcp_ring::Link>();
    const auto& from = request.nodes[group.nodes[i]].host;
    const auto& next = request.nodes[group.nodes[(i + 1) % group.nodes.size()]].host;
    const auto to = text("{} at {}", next, link.target);
    bytes += link.bytes;
    if (link.wrong_words > 0) {
      trial.timeouts_only = false;
      trial.suspicions.push_back(
          proven({"health.wrong_values", Severity::error,
                  text("data sent to {} arrived damaged: {} of {} words wrong", to, link.wrong_words, link.bytes / 4),
                  damage_cure, from}));
    } else if (!link.works()) {
      trial.suspicions.push_back(
          proven({"health.link_dead", Severity::error, text("cannot send to {}: {}", to, link.error),
                  "check the route, firewall and MTU between them, and GLOO_SOCKET_IFNAME if you set it", from}));
    } else {
      rates.push_back(link.bits_per_second);
      if (from != next) trial.neighbour_rates.push_back(link.bits_per_second);
    }
  }
  if (rates.size() < group.nodes.size()) return trial;
  trial.bits_per_second = std::ranges::min(rates);
  trial.summary = text("TCP exchange around {}, every byte right", counted(std::ssize(group.nodes), "node"));
  trial.details = {{"test", "tcp_exchange"}, {"nodes", rates.size()}, {"bytes", bytes}};
  return trial;
}

}  // namespace gpulaunch::health
