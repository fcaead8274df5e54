#pragma once

#include "launcher/server/members.hpp"
#include "launcher/server/round.hpp"

namespace gpulaunch {

// The checks of one formation: carries the leader's rounds to the nodes and back, and notices who does not answer.
class Checking {
 public:
  // `rounds` counts those of the whole job, so that a late result cannot pass for a newer round's.
  Checking(const Members& members, Outbox& outbox, message::Lead lead, int& rounds, Instant now);

  // Whether this is the present leader, between rounds.
  [[nodiscard]] bool awaits(MemberId from, int formation) const;
  // False for an impossible one.
  bool open(message::OpenRound request, Instant now);
  void take(MemberId from, message::Offer offer, Instant now);
  void take(MemberId from, message::Result result, Instant now);
  // Returns a member whose answer is overdue.
  std::optional<MemberId> tick(Instant now);
  [[nodiscard]] Instant next_tick() const { return round_ ? round_->next_tick() : deadline_; }

 private:
  [[nodiscard]] MemberId leader() const { return members_.order().front(); }
  [[nodiscard]] bool is_in_round(MemberId from, int round) const;
  void continue_round(Round::Messages messages, Instant now);
  void await_leader(Instant now);

  const Members& members_;
  Outbox& outbox_;
  int formation_;
  int& rounds_;
  std::optional<Round> round_;
  Instant deadline_;  // for the leader's next word
};

}  // namespace gpulaunch
