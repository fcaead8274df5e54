// A job as the rendezvous server sees it. No I/O and no clock: events and the time go in, actions come out.
//
//   gathering -> checking -> running -> failing -> stopping -> ended
//                  ^   |        ^                      |
//                  +---+        +---- next attempt ----+
//           a host is left out
#pragma once

#include <optional>
#include <set>
#include <variant>
#include <vector>

#include "launcher/rendezvous/roster.hpp"
#include "launcher/rendezvous/round.hpp"

namespace gpulaunch {

namespace action {
struct Send {
  MemberId to = 0;
  message::ToAgent message;
};
// The job has its members and takes no more.
struct CloseDoors {};
// Empty the workers' store and cut its clients.
struct ResetStore {};
// Stop listening, so that rank 0 can.
struct ReleasePort {};
}  // namespace action

using Action = std::variant<action::Send, action::CloseDoors, action::ResetStore, action::ReleasePort>;
using Actions = std::vector<Action>;

class Job {
 public:
  Job(const message::Terms& terms, Instant now);

  Actions receive(MemberId from, message::ToServer incoming, Instant now);
  Actions disconnect(MemberId member, Instant now);
  // Due at next_tick(); harmless at any other time.
  Actions tick(Instant now);

  [[nodiscard]] Instant next_tick() const;
  [[nodiscard]] bool ended() const { return phase_ == Phase::ended; }
  [[nodiscard]] bool is_member(MemberId id) const { return roster_.members().contains(id); }
  [[nodiscard]] bool is_leader(MemberId id) const { return !order_.empty() && order_.front() == id; }

 private:
  enum class Phase { gathering, checking, running, failing, stopping, ended };

  void on(MemberId from, message::Join join);
  void on(MemberId from, message::Offer offer);
  void on(MemberId from, message::Result result);
  void on(MemberId from, message::OpenRound request);
  void on(MemberId from, const message::Verdict& verdict);
  void on(MemberId from, message::WorkerFailed report);
  void on(MemberId from, message::WorkersGone report);
  void on(MemberId from, message::Signalled report);

  void tick_gathering();
  void tick_checking();
  void attendance_changed();
  void form();
  void await_leader();
  void continue_round(Round::Mail mail);
  void leave_out(const std::vector<int>& ranks);
  void start_attempt();
  void record(Failure failure);
  void stop(int signal, bool kill, const std::string& reason);
  void conclude_attempt();
  void lose(MemberId member, const std::string& how);
  void end(const message::End& ending);
  void send(MemberId to, message::ToAgent outgoing);
  void send_all(const message::ToAgent& outgoing);

  message::Terms terms_;
  Roster roster_;
  Phase phase_ = Phase::gathering;
  Instant now_;
  Instant deadline_;  // of the current phase
  Instant last_call_ = never;
  Instant next_announcement_ = never;
  Actions actions_;

  std::vector<MemberId> order_;
  std::map<MemberId, int> rank_of_;
  int rounds_ = 0;
  std::optional<Round> round_;
  message::StorePlace store_ = message::StorePlace::served;

  int attempt_ = 0;
  std::set<MemberId> busy_;  // members whose workers are not yet gone
  std::optional<Failure> cause_;
  std::optional<message::End> interruption_;
  bool killing_ = false;
  bool lost_member_ = false;
};

}  // namespace gpulaunch
