// A job as the rendezvous server sees it. No I/O and no clock: events and the time go in, actions come out.
//
//   gathering -> checking -> attempt -> ended
//       ^           |           |
//       +-----------+- regroup -+
//
// A new attempt starts only when every node of the last has said that its workers are gone, has closed its connection,
// or has been silent for longer than its lease.
#pragma once

#include "launcher/server/attempt.hpp"
#include "launcher/server/checking.hpp"

namespace gpulaunch {

// How a connection ended. An agent closes its own only when its workers are gone, and resets one that it gives up on.
enum class Disconnect { closed, broken };

// Takes its Members from one phase to the next. The phases have their own classes: Checking and Attempt.
class Job {
 public:
  // `instance` is random.
  Job(message::Terms terms, std::uint64_t instance, Instant now);

  Actions receive(MemberId from, message::ToServer incoming, Instant now);
  Actions disconnect(MemberId member, Disconnect how, Instant now);
  // Due at next_tick(); harmless at any other time.
  Actions tick(Instant now);
  // The answer to LookAtStore.
  void take_awaited_keys(std::vector<AwaitedKey> keys);
  // For the next view.
  Actions take_stacks(Instant now);

  [[nodiscard]] bool is_taking_stacks() const { return attempt_ && attempt_->job_watch().is_taking_stacks(); }
  [[nodiscard]] Instant next_tick() const;
  [[nodiscard]] bool ended() const { return ending_.has_value(); }
  [[nodiscard]] const std::optional<message::End>& ending() const { return ending_; }
  // Ended, or without a node: its name is free for a new job.
  [[nodiscard]] bool is_over() const;
  [[nodiscard]] bool is_member(MemberId id) const { return members_.contains(id); }
  [[nodiscard]] const message::Terms& terms() const { return terms_; }
  [[nodiscard]] message::JobView view() const;

 private:
  // Joining, coming back and being lost: job_joining.cpp
  void on(MemberId from, message::Join join);
  void on(MemberId from, const message::Quit& quit);
  [[nodiscard]] std::optional<std::string> objection(const message::Join& join) const;
  void admit(MemberId from, message::Join join);
  void resume(MemberId from, message::Join join);
  void adopt(const message::Rejoin& rejoin);
  bool claim_rank(MemberId from, const message::Rejoin& rejoin);
  void welcome(MemberId member, std::int64_t sent_at);
  [[nodiscard]] bool leaves_a_successor(MemberId member) const;
  [[nodiscard]] Failure loss_of(MemberId member, const std::string& how) const;
  void lose(MemberId member, const std::string& how, bool workers_are_gone);
  void forget(MemberId member);

  // From phase to phase: job.cpp
  void on(MemberId from, message::Ping ping);
  void on(MemberId from, message::SpareReady ready);
  void on(MemberId from, message::OpenRound request);
  void on(MemberId from, message::Offer offer);
  void on(MemberId from, message::Result result);
  void on(MemberId from, const message::Verdict& verdict);
  void on(MemberId from, message::Evidence evidence);
  void on(MemberId from, message::Seen seen);
  void on(MemberId from, message::Monitored monitored);
  void on(MemberId from, message::WorkerFailed report);
  void on(MemberId from, message::WorkersGone report);
  void on(MemberId from, const message::Signalled& report);

  [[nodiscard]] bool is_gathering() const { return !checking_ && !attempt_ && !ended(); }
  void advance(Instant now);
  Actions take_actions();
  void members_changed();
  [[nodiscard]] bool has_its_host() const;
  void tick_gathering();
  void form();
  void leave_out(const std::vector<int>& ranks);
  void start_attempt();
  void tick_attempt();
  [[nodiscard]] bool may_restart_after(FailureKind kind) const;
  void conclude(const Attempt::Summary& attempt);
  void regroup(const std::string& reason, const std::optional<Failure>& after = std::nullopt);
  void end(message::End ending);

  message::Terms terms_;
  Timing timing_;
  WakingClock clock_;
  Instant now_;
  Instant created_;
  Instant next_sweep_;
  Outbox outbox_;
  Members members_;
  message::History history_;
  TimeSpent spent_;

  // The phase. With none of these, the job gathers.
  std::optional<Checking> checking_;
  std::optional<Attempt> attempt_;
  std::optional<message::End> ending_;

  // While it gathers
  Instant join_deadline_;
  Instant last_call_ = never;
  Instant next_announcement_ = never;
  Instant pause_end_;                 // after attempts that died at once
  std::optional<message::End> doom_;  // at doom_at_, since a node that the job needs was refused
  Instant doom_at_ = never;
  Instant fence_;  // until which workers that we no longer hear of may run

  // What earlier phases have left
  bool has_formed_ = false;
  bool has_started_ = false;           // an attempt of its own
  std::optional<Instant> claims_end_;  // set in a job that was learnt back from its nodes
  int formations_ = 0;
  int rounds_ = 0;
  int concluded_ = -1;  // the last attempt that ended here
  std::vector<MemberId> checked_order_;
  message::Verdict verdict_;
  std::string findings_payload_;
  std::optional<Failure> last_failure_;
  std::vector<RepeatedFailure> causes_;
  int quick_deaths_ = 0;  // in a row
  bool failure_is_reviewed_ = true;
  std::optional<message::End> interruption_;
};

}  // namespace gpulaunch
