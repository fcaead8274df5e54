#pragma once

#include "launcher/server/inquiry.hpp"
#include "launcher/server/job_watch.hpp"
#include "launcher/server/progress.hpp"

namespace gpulaunch {

// One run of the job's workers: whose still run, why they are stopped, and which failure was the cause.
//
//   running -> failing -> stopping
class Attempt {
 public:
  // What the job decides on, once the workers are gone.
  struct Summary {
    int number = 0;
    std::optional<Failure> cause;
    std::string plan;  // why it was stopped, when nothing had failed
    std::map<MemberId, message::End> leavers;
    Duration lasted = Duration::max();  // until its first failure
    std::map<StopEnd, std::vector<int>> ranks_by_end;
  };

  // `unclaimed` ranks are those whose nodes a restarted server has not yet heard from.
  Attempt(const message::Terms& terms, Members& members, Outbox& outbox, int number, int unclaimed, Instant now);

  // False when no rank is left to claim.
  bool claim(MemberId id, const message::Assigned& place);
  // Nobody will claim that node's rank: its server has been replaced, and so its workers are gone too.
  void lose_host(const std::string& host, Instant now);
  void give_up_claims(Instant now);

  void hear(MemberId from, message::Progress progress, Instant now);
  void take(MemberId from, message::Evidence evidence);
  void take(std::vector<AwaitedKey> keys) { inquiry_.take(std::move(keys)); }
  void take(MemberId from, message::Seen seen, Instant now) { watch_.take(from, std::move(seen), now); }
  void take(MemberId from, message::Monitored monitored);
  void take_stacks(Instant now) { watch_.take_stacks(busy_, now); }
  void pass_on(Instant now) { watch_.pass_on(now); }
  void worker_failed(MemberId from, Failure failure, Instant now);
  void node_failed(MemberId member, Failure loss, Instant now);
  // A member has had a signal. With `leaving` it goes alone, and gets that ending; without, the whole job stops.
  void signalled(MemberId from, const message::Signalled& report, const std::optional<message::End>& leaving,
                 Instant now);
  // The member itself says that they have ended.
  void workers_ended(MemberId member, std::vector<StopEnd> ends, Instant now);
  void workers_gone(MemberId member);
  void stop_as_planned(const std::string& plan, Instant now);

  // At each heartbeat: looks for slow ranks and a hang, and for room to grow.
  void watch(Instant now);
  void tick(Instant now);
  [[nodiscard]] Instant next_tick(Instant now) const;
  // A member that should have confirmed by now that its workers are gone.
  [[nodiscard]] std::optional<MemberId> overdue(Instant now) const;

  [[nodiscard]] int number() const { return summary_.number; }
  [[nodiscard]] bool is_running() const { return state_ == State::running; }
  [[nodiscard]] bool is_over() const { return busy_.empty() && unclaimed_ == 0; }
  [[nodiscard]] const std::set<MemberId>& busy() const { return busy_; }
  [[nodiscard]] const std::optional<message::Stop>& stop_order() const { return stop_; }
  [[nodiscard]] const JobWatch& job_watch() const { return watch_; }
  [[nodiscard]] const Summary& summary() const { return summary_; }
  // The same, with the cause behind its failure.
  [[nodiscard]] Summary conclude() const;

 private:
  enum class State { running, failing, stopping };

  void watch_for_a_hang(Instant now);
  void record(Failure failure, Instant now);
  void stop(const message::Signalled& how, const std::string& reason, Instant now);

  const message::Terms& terms_;
  Members& members_;
  Outbox& outbox_;
  Summary summary_;
  State state_ = State::running;
  Instant deadline_ = never;  // of the state
  Instant grow_at_ = never;
  std::set<MemberId> busy_;  // members whose workers are not yet gone
  int unclaimed_;
  Instant started_;
  ProgressTracker progress_;
  JobWatch watch_;
  std::string why_it_hangs_;
  Inquiry inquiry_;
  std::optional<message::Stop> stop_;
};

}  // namespace gpulaunch
