#include "launcher/server/members.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"

namespace gpulaunch {

Members::Members(const message::Terms& terms, Outbox& outbox)
    : terms_(terms), timing_(terms.lease_seconds), outbox_(outbox), roster_(terms) {}

std::optional<std::string> Members::objection(const message::Join& join) const {
  std::set<MemberId> replaceable;
  for (const auto id : roster_.claimants_of(join.node_rank)) {
    if (timing_.has_lease() && is_silent(id)) replaceable.insert(id);
  }
  return roster_.objection(join, replaceable);
}

bool Members::is_stranger(const message::Join& join) const {
  return terms_.run_id == unnamed_job && !terms_.all_were_started && !commands_with_ranks_.empty() &&
         std::ranges::none_of(join.command_digests,
                              [this](const auto& digest) { return commands_with_ranks_.contains(digest); });
}

void Members::add(MemberId id, message::Join join, std::optional<int> last_rank, Instant now) {
  roster_.add(id, std::move(join), last_rank);
  states_[id] = {now};
}

void Members::remove(MemberId id) {
  roster_.remove(id);
  states_.erase(id);
  places_.erase(id);
}

void Members::hear(MemberId id, Instant now) {
  if (const auto known = states_.find(id); known != states_.end()) known->second.heard = now;
}

std::vector<MemberId> Members::sweep(Instant now) {
  Strings fell_silent;
  Strings are_back;
  std::vector<MemberId> expired;
  for (auto& [id, state] : states_) {
    const bool is_ranked = has_rank(id);
    const bool is_silent = (is_ranked || timing_.has_lease()) && now - state.heard >= timing_.silence;
    if (std::exchange(state.is_silent, is_silent) != is_silent && is_ranked)
      (is_silent ? fell_silent : are_back).push_back(join_of(id).host);
    // One without a rank has no workers, and can simply join again.
    if (timing_.has_lease() && (is_ranked ? now - state.heard >= timing_.certainty() : is_silent))
      expired.push_back(id);
  }
  if (!fell_silent.empty()) {
    send_all(
        message::Notice{text("{} has been silent for {:g} s{}", abbreviate(fell_silent), to_seconds(timing_.silence),
                             timing_.has_lease() ? text(", and is given up after {:g} s", terms_.lease_seconds)
                                                 : ". To have such a node given up, use --node-timeout")});
  }
  if (!are_back.empty()) send_all(message::Notice{text("{} is back", abbreviate(are_back)), false});
  return expired;
}

void Members::assign_ranks(const message::History& history, Instant now) {
  order_ = roster_.choose_order(history.attempt >= 0);
  places_.clear();
  for (auto& place : roster_.assign(order_)) {
    const auto id = order_[place.node_rank];
    place.history = history;
    places_[id] = place;
    commands_with_ranks_.insert(join_of(id).command_digests.begin(), join_of(id).command_digests.end());
    // Without a lease, it had no heartbeat until now.
    if (!timing_.has_lease()) states_.at(id) = {now};
    outbox_.send(id, std::move(place));
  }
  for (const auto& [id, state] : states_) {
    if (!has_rank(id)) outbox_.send(id, message::Spare{history});
  }
}

void Members::await_claims(int nodes) {
  places_.clear();
  order_.assign(nodes, 0);
}

bool Members::claim(MemberId id, const message::Assigned& place) {
  if (place.nodes != std::ssize(order_) || order_[place.node_rank] != 0) return false;
  order_[place.node_rank] = id;
  places_[id] = place;
  return true;
}

void Members::send_all(const message::ToAgent& outgoing) {
  for (const auto& [id, state] : states_) outbox_.send(id, outgoing);
}

void Members::send_ranked(const message::ToAgent& outgoing) {
  for (const auto& [id, place] : places_) outbox_.send(id, outgoing);
}

std::vector<MemberId> Members::by_seniority() const {
  auto everyone = order_;
  std::erase_if(everyone, [this](MemberId id) { return !has_rank(id); });
  for (const auto id : roster_.in_order()) {
    if (!has_rank(id)) everyone.push_back(id);
  }
  return everyone;
}

void Members::send_regroup(message::Regroup regroup) {
  const auto heirs = !order_.empty() && !contains(order_.front()) ? by_seniority() : std::vector<MemberId>();
  for (const auto& [id, state] : states_) {
    regroup.speaks_for_job = !heirs.empty() && id == heirs.front();
    outbox_.send(id, regroup);
  }
}

void Members::send_ending(const message::End& ending) {
  std::set<std::string> consoles;
  bool has_speaker = false;
  // Node rank 0 first, since it prints for its console.
  for (const auto id : by_seniority()) {
    const auto& join = join_of(id);
    auto theirs = ending;
    theirs.speaks_for_job = !is_silent(id) && !is_stranger(join) && !std::exchange(has_speaker, true);
    theirs.told_by_another = !join.console.empty() && (is_silent(id) || !consoles.insert(join.console).second);
    // It came before the job had formed, and its command never ran.
    if (is_stranger(join)) theirs = {exit_status::job_broken, stranger_refusal};
    outbox_.send(id, std::move(theirs));
  }
}

int Members::ready_spares() const {
  SegmentCount ready(terms_.segment);
  for (const auto& [id, state] : states_) {
    if (state.is_ready && !has_rank(id)) ready.add(join_of(id).location.domain());
  }
  return ready.usable();
}

}  // namespace gpulaunch
