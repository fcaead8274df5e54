#include "launcher/checks/leadership.hpp"

#include <boost/asio/post.hpp>

#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

Async<> keep_verdict(Leader& leader, message::Verdict& verdict) { verdict = co_await leader.check_only(); }

}  // namespace

Leadership::Leadership(Loop& loop, Node& node, LeaderSettings settings, SendToServer send)
    : loop_(loop), node_(node), settings_(settings), send_(std::move(send)), running_(loop), answered_(loop) {}

void Leadership::take(message::Results results) {
  results_ = std::move(results);
  answered_.notify();
}

Async<> Leadership::lead_checks(message::Lead lead) {
  const int formation = lead.formation;
  Leader leader(loop_, node_, settings_, std::move(lead), [this, formation](message::OpenRound round) {
    round.formation = formation;
    return run_round(std::move(round));
  });
  auto verdict = co_await leader.run();
  co_await throw_if_cancelled();
  verdict.formation = formation;
  send_(verdict);
}

Async<message::Results> Leadership::run_round(message::OpenRound round) {
  results_.reset();
  send_(std::move(round));
  while (!results_) co_await answered_.wait();
  co_await throw_if_cancelled();
  co_return std::move(*results_);
}

Async<message::Verdict> Leadership::check_alone(message::Join join, Tasks& tasks) {
  message::Lead lead;
  lead.nodes.push_back(
      {join.host, join.role, join.workers, join.hosts_server, {}, join.payload, has(join.bad_hosts, join.host)});
  Leader leader(loop_, node_, settings_, lead,
                [this, &tasks](message::OpenRound round) { return run_round_alone(std::move(round), tasks); });
  message::Verdict verdict;
  co_await tasks.exclusively(keep_verdict(leader, verdict));
  co_return verdict;
}

Async<message::Results> Leadership::run_round_alone(message::OpenRound round, Tasks& tasks) {
  message::Results results;
  const PluginRunner::OnOffer answer_own_offer = [this](const Json& value) {
    asio::post(loop_, [this, value] { node_.deliver({true, value, value, value}); });
  };
  for (const auto& group : round.groups) {
    const message::Task task{0, 0, 1, group.payloads.at(0)};
    const auto report = co_await tasks.carry_out(task, answer_own_offer);
    results.groups.emplace_back(1, dump_json(report));
  }
  co_return results;
}

}  // namespace gpulaunch
