// A node's side of the job: its lease, its attempt, and what to do when the server does not answer. No I/O and no
// clock, like the Job that it talks to. The checks' messages are not its business.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "launcher/process/lease.hpp"
#include "launcher/rendezvous/messages.hpp"
#include "launcher/rendezvous/timing.hpp"

namespace gpulaunch {

namespace duty {
struct Send {
  message::ToServer message;
};
// Reset the connection, if there is one, and make another.
struct Redial {};
struct StartWorkers {
  message::Assigned place;
  int attempt = 0;
};
struct StopWorkers {
  int signal = 0;
  bool kill = false;
};
struct FreezeWorkers {
  bool frozen = false;
};
// The keeper holds the workers to this too, in case the agent cannot.
struct TellKeeper {
  Instant lease_end;
};
struct Say {
  message::Notice notice;
};
struct Finish {
  message::End ending;
  bool from_server = false;
};
}  // namespace duty

using Duty = std::variant<duty::Send, duty::Redial, duty::StartWorkers, duty::StopWorkers, duty::FreezeWorkers,
                          duty::TellKeeper, duty::Say, duty::Finish>;
using Duties = std::vector<Duty>;

class Membership {
 public:
  enum class Loss { closed, broken, nobody_listens };

  Membership(std::string host, double join_seconds, Instant now);

  Duties connect(message::Join join, bool standalone, Instant now);
  Duties disconnect(Loss how, Instant now);
  Duties receive(const message::ToAgent& incoming, Instant now);
  Duties worker_failed(Failure failure, Instant now);
  Duties workers_gone(Instant now);
  Duties signal(int number, bool kill, Instant now);
  Duties tick(Instant now);
  // The node has sent something of its own, which does for a heartbeat.
  void note_speech() { spoke_ = now_; }
  void report(message::Vitals vitals) { vitals_ = std::move(vitals); }

  [[nodiscard]] Instant next_tick() const;
  [[nodiscard]] const std::optional<message::History>& history() const { return history_; }
  [[nodiscard]] const std::optional<message::End>& interruption() const { return interruption_; }
  [[nodiscard]] Duration silence() const { return now_ - heard_; }
  [[nodiscard]] bool is_cut_off() const { return cut_off_; }
  [[nodiscard]] double hang_seconds() const { return terms_.hang_seconds; }

 private:
  // This node's part in one attempt.
  struct Seat {
    message::Assigned place;
    int attempt = 0;
    std::optional<Failure> failure;  // the one that explains most
    bool was_stopped = false;
  };

  void on(const message::Refused& refusal);
  void on(const message::Admitted& admitted);
  void on(const message::Pong& pong) { renew(pong.sent_at); }
  void on(const message::Dismissed& dismissal);
  void on(const message::Waiting& waiting) { attendance_ = waiting.summary; }
  void on(const message::Spare& spare);
  void on(const message::Regroup& regroup);
  void on(const message::Assigned& place);
  void on(const message::Start& start);
  void on(const message::Stop& stop);
  void on(const message::End& ending) { finish(ending, true); }
  void on(const auto& /*about_the_checks*/) {}

  void advance(Instant now);
  Duties settle();
  void keep_lease();
  void keep_in_touch();
  void offer_to_join();
  void renew(std::int64_t sent_at);
  void leave_attempt(const message::History& history);
  void drop_out(const std::string& why);
  void stop_workers(int signal, bool kill);
  void redial();
  void lose_server(const std::string& how);
  void finish(message::End ending, bool from_server);
  void send(message::ToServer outgoing);

  std::string host_;
  double join_seconds_;
  WakingClock clock_;
  Instant real_now_;
  Instant now_;
  Duties duties_;

  std::optional<message::Join> join_;  // while connected
  bool has_joined_ = false;            // on this connection
  bool standalone_ = false;
  message::Admitted terms_;
  Timing timing_;
  Lease lease_;
  Instant heard_;
  Instant spoke_;
  Instant dialled_;
  Instant next_ping_;
  Instant join_deadline_;
  Instant patience_ = never;  // for the server's answer to a failure or a signal
  bool named_silence_ = false;
  bool cut_off_ = false;
  std::string attendance_;
  std::string server_host_;

  std::optional<message::History> history_;
  std::optional<message::Assigned> place_;
  std::optional<int> last_rank_;
  std::optional<Seat> seat_;
  bool start_is_due_ = false;
  bool working_ = false;
  int deferred_signal_ = 0;
  message::Vitals vitals_;
  std::optional<message::Signalled> signalled_;
  std::optional<message::End> interruption_;
  bool finished_ = false;
};

}  // namespace gpulaunch
