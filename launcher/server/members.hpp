#pragma once

#include "launcher/protocol/timing.hpp"
#include "launcher/server/outbox.hpp"
#include "launcher/server/roster.hpp"

namespace gpulaunch {

// A job's membership: who is in it, who has a rank, and who has fallen silent.
class Members {
 public:
  Members(const message::Terms& terms, Outbox& outbox);

  // Why this node cannot be a member, whatever the job's phase.
  [[nodiscard]] std::optional<std::string> objection(const message::Join& join) const;
  // In a job without a name, only its command tells a late node from another job's.
  [[nodiscard]] bool is_stranger(const message::Join& join) const;
  void add(MemberId id, message::Join join, std::optional<int> last_rank, Instant now);
  void remove(MemberId id);

  void hear(MemberId id, Instant now);
  void mark_ready(MemberId id) { states_.at(id).is_ready = true; }
  void mark_quitting(MemberId id, std::string reason) { states_.at(id).reason_to_quit = std::move(reason); }
  // Names those that have fallen silent or are back. Returns those whose lease has surely run out.
  std::vector<MemberId> sweep(Instant now);

  // Gives out the ranks, and tells every member its own or that it is a spare.
  void assign_ranks(const message::History& history, Instant now);
  // On a restarted server: empties the ranks, for the nodes to claim theirs.
  void await_claims(int nodes);
  // False when the rank is taken.
  bool claim(MemberId id, const message::Assigned& place);

  void send_all(const message::ToAgent& outgoing);
  void send_ranked(const message::ToAgent& outgoing);
  void send_regroup(message::Regroup regroup);
  void send_ending(const message::End& ending);

  [[nodiscard]] const Roster& roster() const { return roster_; }
  [[nodiscard]] int size() const { return roster_.size(); }
  // Those that could have a rank, were there room.
  [[nodiscard]] int usable() const { return roster_.segments().usable(); }
  [[nodiscard]] bool contains(MemberId id) const { return states_.contains(id); }
  [[nodiscard]] const message::Join& join_of(MemberId id) const { return roster_.members().at(id); }
  [[nodiscard]] bool has_rank(MemberId id) const { return places_.contains(id); }
  [[nodiscard]] const message::Assigned& place_of(MemberId id) const { return places_.at(id); }
  // By node rank. It keeps members that have left, and has 0 for a rank that is not yet claimed.
  [[nodiscard]] const std::vector<MemberId>& order() const { return order_; }
  [[nodiscard]] bool is_silent(MemberId id) const { return states_.at(id).is_silent; }
  [[nodiscard]] Instant last_heard(MemberId id) const { return states_.at(id).heard; }
  [[nodiscard]] const std::string& reason_to_quit(MemberId id) const { return states_.at(id).reason_to_quit; }
  // In whole segments.
  [[nodiscard]] int ready_spares() const;

 private:
  struct State {
    Instant heard;
    bool is_silent = false;
    bool is_ready = false;  // as a spare
    std::string reason_to_quit;
  };

  // Those with ranks in their order, and then the rest.
  [[nodiscard]] std::vector<MemberId> by_seniority() const;

  const message::Terms& terms_;
  Timing timing_;
  Outbox& outbox_;
  Roster roster_;
  std::map<MemberId, State> states_;
  std::vector<MemberId> order_;
  std::map<MemberId, message::Assigned> places_;
  std::set<std::string> commands_with_ranks_;
};

inline constexpr const char* stranger_refusal =
    "another job is using this endpoint, and runs a different command. Give each job its own --rdzv-id or port; if "
    "this is one job, give all its nodes the same --rdzv-id";

}  // namespace gpulaunch
