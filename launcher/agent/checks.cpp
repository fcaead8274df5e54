#include "launcher/agent/checks.hpp"

namespace gpulaunch {

struct Checks::Abandoned : std::exception {};

Checks::Checks(Loop& loop, Node& node, const Settings& settings, const Placement& placement, const ServerLink& link,
               Tasks::Send send)
    : loop_(loop),
      node_(node),
      settings_(settings),
      placement_(placement),
      send_(std::move(send)),
      tasks_(loop, node, send_, link, placement.loopback_only, settings.rendezvous.store_clients),
      changed_(loop) {}

void Checks::abandon() {
  ++generation_;
  tasks_.abandon();
  changed_.notify();
}

void Checks::take(message::Results results) {
  results_ = std::move(results);
  changed_.notify();
}

Async<> Checks::conduct(message::Lead lead) {
  const int generation = generation_;
  const int formation = lead.formation;
  const Leader::RunRound through_the_server = [this, generation, formation](message::OpenRound round) {
    round.formation = formation;
    return run_round(std::move(round), generation);
  };
  Leader leader(node_, settings_, placement_, std::move(lead), through_the_server);
  try {
    auto verdict = co_await leader.conduct();
    verdict.formation = formation;
    if (generation == generation_) send_(verdict);
  } catch (const Abandoned&) {
    log::debug("the checks were cut short, as the job is forming again");
  }
}

Async<message::Results> Checks::run_round(message::OpenRound round, int generation) {
  if (generation != generation_) throw Abandoned();
  results_.reset();
  send_(std::move(round));
  while (!results_ && generation == generation_) co_await changed_.wait();
  if (generation != generation_ || !results_) throw Abandoned();
  co_return std::move(*results_);
}

Async<message::Verdict> Checks::check_alone(message::Join join) {
  message::Lead lead;
  lead.nodes.push_back({join.host, join.role, join.workers, join.hosts_server, {}, join.payload});
  Leader leader(node_, settings_, placement_, lead,
                [this](message::OpenRound round) { return run_round_alone(std::move(round)); });
  co_await tasks_.hold();
  auto verdict = co_await leader.check_only();
  tasks_.release();
  co_return verdict;
}

Async<message::Results> Checks::run_round_alone(message::OpenRound round) {
  message::Results results;
  const std::function<void(const Json&)> answer_own_offer = [this](const Json& value) {
    asio::post(loop_, [this, value] { node_.deliver({true, value, value, value}); });
  };
  for (const auto& group : round.groups) {
    const message::Task task{0, 0, 1, group.payloads.at(0)};
    const auto report = co_await tasks_.carry_out(task, answer_own_offer);
    results.groups.emplace_back(1, dump_json(report));
  }
  co_return results;
}

}  // namespace gpulaunch
