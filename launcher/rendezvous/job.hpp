// A job as the rendezvous server sees it. No I/O and no clock: events and the time go in, actions come out.
//
//   gathering -> checking -> running -> failing -> stopping -> ended
//       ^           |                                  |
//       +-----------+------------ regroup -------------+
//
// A new attempt starts only when every node of the last has said that its workers are gone, has closed its connection,
// or has been silent for longer than its lease.
#pragma once

#include <optional>
#include <set>
#include <variant>
#include <vector>

#include "launcher/rendezvous/hang.hpp"
#include "launcher/rendezvous/roster.hpp"
#include "launcher/rendezvous/round.hpp"
#include "launcher/rendezvous/timing.hpp"

namespace gpulaunch {

namespace action {
struct Send {
  MemberId to = 0;
  message::ToAgent message;
};
// The job has all the members that it wants.
struct CloseDoors {};
// Empty the workers' store and cut its clients.
struct ResetStore {};
// Stop listening, so that rank 0 can.
struct ReleasePort {};
}  // namespace action

using Action = std::variant<action::Send, action::CloseDoors, action::ResetStore, action::ReleasePort>;
using Actions = std::vector<Action>;

// How a connection ended. An agent closes its own only when its workers are gone, and resets one that it gives up on.
enum class Parting { closed, broken };

class Job {
 public:
  // `instance` is random.
  Job(const message::Terms& terms, std::uint64_t instance, Instant now);

  Actions receive(MemberId from, message::ToServer incoming, Instant now);
  Actions disconnect(MemberId member, Parting how, Instant now);
  // Due at next_tick(); harmless at any other time.
  Actions tick(Instant now);

  [[nodiscard]] Instant next_tick() const;
  [[nodiscard]] bool ended() const { return phase_ == Phase::ended; }
  // Ended, or without a node: its name is free for a new job.
  [[nodiscard]] bool is_over() const;
  [[nodiscard]] bool is_member(MemberId id) const { return roster_.members().contains(id); }
  [[nodiscard]] const message::Terms& terms() const { return terms_; }
  [[nodiscard]] message::JobView view() const;

 private:
  enum class Phase { gathering, checking, running, failing, stopping, ended };

  struct Presence {
    Instant heard;
    bool named_as_silent = false;
    bool fit = false;
  };

  // What is known of the attempt under way.
  struct Attempt {
    Attempt(int attempt, Instant now) : number(attempt), vigil(attempt, now) {}
    int number;
    Vigil vigil;
    std::set<MemberId> busy;                     // members whose workers are not yet gone
    std::optional<std::set<MemberId>> examined;  // and have not yet answered
    std::optional<Failure> cause;
    std::optional<message::Stop> stop;
    std::string plan;  // why it was stopped, when nothing had failed
    std::map<MemberId, message::End> leavers;
    int unclaimed = 0;  // seats whose nodes a restarted server has not yet heard from
  };

  // Who is in the job: job_members.cpp
  void on(MemberId from, message::Join join);
  void on(MemberId from, message::Ping ping);
  void on(MemberId from, message::Fit fit);
  [[nodiscard]] std::optional<std::string> objection(const message::Join& join) const;
  void admit(MemberId from, message::Join join);
  void resume(MemberId from, message::Join join);
  void adopt(const message::History& history);
  bool claim_seat(MemberId from, const message::Standing& standing);
  void welcome(MemberId member, std::int64_t sent_at);
  void sweep();
  void lose(MemberId member, const std::string& how, bool workers_are_gone);
  void forget(MemberId member);

  // Its way through the phases: job.cpp
  void on(MemberId from, message::Offer offer);
  void on(MemberId from, message::Result result);
  void on(MemberId from, message::OpenRound request);
  void on(MemberId from, const message::Verdict& verdict);
  void on(MemberId from, message::WorkerFailed report);
  void on(MemberId from, message::WorkersGone report);
  void on(MemberId from, message::Signalled report);
  void on(MemberId from, message::Traces traces);

  void advance(Instant now) { now_ = clock_.read(now, timing_.heartbeat); }
  Actions settle();
  void tick_gathering();
  void tick_checking();
  void tick_attempt(Attempt& attempt);
  void watch_attempt(Attempt& attempt);
  void attendance_changed();
  void form();
  void await_leader();
  [[nodiscard]] bool heeds(MemberId from, int formation) const;
  void continue_round(Round::Mail mail);
  void leave_out(const std::vector<int>& ranks);
  void start_attempt();
  void record(Attempt& attempt, Failure failure);
  void stop(Attempt& attempt, int signal, bool kill, const std::string& reason);
  [[nodiscard]] bool may_restart_after(FailureKind kind) const;
  void conclude(const Attempt& attempt);
  void regroup(const std::string& reason, const std::optional<Failure>& after = std::nullopt);
  void end(const message::End& ending);
  void send(MemberId to, message::ToAgent outgoing);
  void send_all(const message::ToAgent& outgoing);
  void send_seated(const message::ToAgent& outgoing);

  message::Terms terms_;
  Timing timing_;
  Roster roster_;
  std::map<MemberId, Presence> presence_;
  message::History history_;
  Phase phase_ = Phase::gathering;
  WakingClock clock_;
  Instant now_;
  Instant deadline_;  // of the current phase
  Instant next_sweep_;
  Instant last_call_ = never;
  Instant next_announcement_ = never;
  Instant fence_;  // until which workers that we no longer hear of may run
  Actions actions_;

  bool has_formed_ = false;
  bool has_started_ = false;           // an attempt of its own
  std::optional<Instant> claims_end_;  // set in a job that was learnt back from its nodes
  Instant born_;
  int formations_ = 0;
  int concluded_ = -1;  // the last attempt that ended here
  std::vector<MemberId> order_;
  std::vector<MemberId> checked_order_;
  std::map<MemberId, message::Assigned> seats_;
  int rounds_ = 0;
  std::optional<Round> round_;
  message::Verdict verdict_;
  std::string findings_payload_;

  std::optional<Attempt> attempt_;
  std::optional<Failure> last_failure_;
  bool failure_is_reviewed_ = true;
  std::optional<message::End> interruption_;
  message::End ending_;
};

}  // namespace gpulaunch
