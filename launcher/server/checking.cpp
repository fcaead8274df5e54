#include "launcher/server/checking.hpp"

namespace gpulaunch {

Checking::Checking(const Members& members, Outbox& outbox, message::Lead lead, int& rounds, Instant now)
    : members_(members), outbox_(outbox), formation_(lead.formation), rounds_(rounds) {
  for (const auto id : members.order()) {
    const auto& join = members.join_of(id);
    lead.nodes.push_back({join.host, join.role, join.workers, join.hosts_server, join.node_rank, join.payload,
                          members.roster().is_remembered(id), join.location.domain()});
  }
  outbox.send(leader(), std::move(lead));
  await_leader(now);
}

bool Checking::awaits(MemberId from, int formation) const {
  return from == leader() && formation == formation_ && !round_;
}

bool Checking::open(message::OpenRound request, Instant now) {
  if (!Round::is_valid(request, static_cast<int>(members_.order().size()))) return false;
  continue_round(round_.emplace(++rounds_, std::move(request), now).take_tasks(), now);
  return true;
}

bool Checking::is_in_round(MemberId from, int round) const {
  return round_ && round_->number() == round && members_.has_rank(from);
}

void Checking::take(MemberId from, message::Offer offer, Instant now) {
  if (is_in_round(from, offer.round))
    continue_round(round_->offer(members_.place_of(from).node_rank, std::move(offer.payload)), now);
}

void Checking::take(MemberId from, message::Result result, Instant now) {
  if (is_in_round(from, result.round))
    continue_round(round_->finish(members_.place_of(from).node_rank, std::move(result), now), now);
}

std::optional<MemberId> Checking::tick(Instant now) {
  if (round_) continue_round(round_->tick(now), now);
  if (!round_) return now >= deadline_ ? std::optional(leader()) : std::nullopt;
  const auto silent = round_->silent_node(now);
  return silent ? std::optional(members_.order()[*silent]) : std::nullopt;
}

void Checking::continue_round(Round::Messages messages, Instant now) {
  for (auto& [rank, outgoing] : messages) outbox_.send(members_.order()[rank], std::move(outgoing));
  if (!round_->complete()) return;
  outbox_.send(leader(), round_->take_results());
  await_leader(now);
}

void Checking::await_leader(Instant now) {
  round_.reset();
  deadline_ = now + from_seconds(members_.join_of(leader()).decision_seconds);
}

}  // namespace gpulaunch
