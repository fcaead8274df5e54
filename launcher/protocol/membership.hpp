// A node's side of the job: its lease, its attempt, and what to do when the server does not answer. No I/O and no
// clock, like the Job that it talks to. The checks' messages are not its business.
#pragma once

#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "launcher/model/lease.hpp"
#include "launcher/protocol/messages.hpp"
#include "launcher/protocol/timing.hpp"

namespace gpulaunch {

namespace node_action {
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
  std::optional<PlannedStop> planned;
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
}  // namespace node_action

using NodeAction =
    std::variant<node_action::Send, node_action::Redial, node_action::StartWorkers, node_action::StopWorkers,
                 node_action::FreezeWorkers, node_action::TellKeeper, node_action::Say, node_action::Finish>;
using NodeActions = std::vector<NodeAction>;

class Membership {
 public:
  enum class Loss { closed, broken, nobody_listens };

  Membership(std::string host, double join_seconds, Instant now);

  NodeActions connect(message::Join join, bool standalone, Instant now);
  NodeActions disconnect(Loss how, Instant now);
  NodeActions receive(const message::ToAgent& incoming, Instant now);
  NodeActions worker_failed(Failure failure, Instant now);
  NodeActions workers_gone(std::vector<StopEnd> ends, Instant now);
  NodeActions signal(const message::Signalled& cause, Instant now);
  // Ends this node's part on its own account, and tells the job why.
  NodeActions quit(message::End ending, Instant now);
  NodeActions tick(Instant now);
  // The node has sent something of its own, which does for a heartbeat.
  void note_sent() { last_sent_ = now_; }
  void report(message::Progress progress) { progress_ = std::move(progress); }

  [[nodiscard]] Instant next_tick() const;
  [[nodiscard]] const std::optional<message::History>& history() const { return history_; }
  [[nodiscard]] const std::optional<message::End>& interruption() const { return interruption_; }
  [[nodiscard]] std::span<const RankSummary> ranks() const {
    return working_ ? progress_.ranks : std::span<const RankSummary>();
  }
  [[nodiscard]] Duration silence() const { return now_ - heard_; }
  [[nodiscard]] bool is_cut_off() const { return cut_off_; }
  [[nodiscard]] double hang_seconds() const { return terms_.hang_seconds; }

 private:
  // This node's part in one attempt.
  struct OwnAttempt {
    message::Assigned place;
    int number = 0;
    std::optional<Failure> failure;  // the one that explains most
    bool was_stopped = false;
    bool is_awaited = true;  // until a server has been told that its workers are gone
    std::vector<StopEnd> ends;
  };

  void on(const message::Refused& refusal);
  void on(const message::Admitted& admitted);
  void on(const message::Pong& pong) { renew(pong.sent_at); }
  void on(const message::Evicted& eviction);
  void on(const message::Waiting& waiting) { who_is_here_ = waiting.summary; }
  void on(const message::Spare& spare);
  void on(const message::Regroup& regroup);
  void on(const message::Assigned& place);
  void on(const message::Start& start);
  void on(const message::Stop& stop);
  void on(const message::End& ending) { finish(ending, true); }
  void on(const auto& /*about_the_checks*/) {}

  void advance(Instant now);
  NodeActions take_actions();
  void keep_lease();
  void send_heartbeat();
  void offer_to_join();
  void renew(std::int64_t sent_at);
  void leave_attempt(const message::History& history);
  void drop_out(const std::string& why);
  void stop_workers(const node_action::StopWorkers& order);
  void confirm_workers_gone();
  [[nodiscard]] bool host_may_return() const;
  void await_host();
  [[nodiscard]] Failure loss_of_host(const std::string& how) const;
  [[nodiscard]] TimeSpent time_spent() const;
  void redial();
  void lose_server(const std::string& how, bool job_is_over = false);
  void finish(message::End ending, bool from_server, bool job_may_go_on = false);
  void send(message::ToServer outgoing);

  std::string host_;
  double join_seconds_;
  WakingClock clock_;
  Instant real_now_;
  Instant now_;
  NodeActions actions_;

  std::optional<message::Join> join_;  // while connected
  bool has_joined_ = false;            // on this connection
  bool standalone_ = false;
  bool hosts_server_ = false;
  message::Admitted terms_;
  Timing timing_;
  Lease lease_;
  Instant heard_;
  Instant last_sent_;
  Instant dialled_;
  Instant next_ping_;
  Instant join_deadline_;
  Instant answer_deadline_ = never;  // for the server's answer to a failure or a signal
  Instant return_deadline_ = never;  // for the node that hosted the server
  bool named_silence_ = false;
  bool cut_off_ = false;
  std::string who_is_here_;
  std::string server_host_;

  std::optional<message::History> history_;
  std::optional<message::Assigned> place_;
  std::optional<int> last_rank_;
  std::optional<OwnAttempt> attempt_;
  bool start_is_due_ = false;
  bool working_ = false;
  std::optional<node_action::StopWorkers> deferred_stop_;
  TimeSpent spent_;
  Instant spent_at_;
  message::Progress progress_;
  std::optional<message::Signalled> signalled_;
  std::optional<message::End> interruption_;
  bool finished_ = false;
};

}  // namespace gpulaunch
