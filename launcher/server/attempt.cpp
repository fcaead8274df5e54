#include "launcher/server/attempt.hpp"

#include <csignal>
#include "launcher/base/ranges.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/base/status.hpp"

namespace gpulaunch {
namespace {

// Beyond the grace period: SIGKILL, the wait for it, and the answer.
constexpr auto teardown_margin = 20s;
constexpr auto traces_time = 15s;

// The first exit is often a victim's. The less a failure explains, the longer we listen for a better one.
Duration listening_time(FailureKind kind) {
  switch (kind) {
    case FailureKind::lost_node:
    case FailureKind::killed:
    case FailureKind::hang:
      return 0s;
    case FailureKind::error:
    case FailureKind::unfinished_error:
      return 200ms;
    case FailureKind::communication:
      break;
  }
  return 3s;
}

std::string reason_to_stop(const Failure& cause) {
  if (cause.kind == FailureKind::hang) return "the job hangs";
  return cause.kind == FailureKind::lost_node ? text("lost {}", cause.host)
                                              : text("rank {} on {} failed", cause.rank, cause.host);
}

}  // namespace

Attempt::Attempt(const message::Terms& terms, Members& members, Outbox& outbox, int number, int unclaimed, Instant now)
    : terms_(terms), members_(members), outbox_(outbox), summary_{number}, unclaimed_(unclaimed), hang_(number, now) {
  if (unclaimed == 0) busy_ = {members.order().begin(), members.order().end()};
}

bool Attempt::claim(MemberId id, const message::Assigned& place) {
  if (unclaimed_ == 0 || !members_.claim(id, place)) return false;
  busy_.insert(id);
  --unclaimed_;
  return true;
}

void Attempt::give_up_claims(Instant now) {
  if (std::exchange(unclaimed_, 0) == 0) return;
  const auto& order = members_.order();
  record({.kind = FailureKind::lost_node,
          .host = text("of rank {}", std::ranges::find(order, 0) - order.begin()),
          .status = exit_status::job_broken,
          .detail = "it did not come back after the server restarted"},
         now);
}

void Attempt::take(MemberId from, message::Traces traces) {
  if (traces.attempt == number() && owing_traces_ && owing_traces_->erase(from) > 0)
    hang_.add(members_.join_of(from).host, std::move(traces));
}

void Attempt::worker_failed(MemberId from, Failure failure, Instant now) {
  // Workers lose their peers when those were told to stop a moment sooner.
  if (busy_.contains(from) && (summary_.plan.empty() || failure.kind != FailureKind::communication))
    record(std::move(failure), now);
}

// A node whose workers have finished takes nothing with it, and one lost during a stop did not cause that stop, unless
// all that we know is that others lost contact.
void Attempt::node_failed(MemberId member, Failure loss, Instant now) {
  const auto& cause = summary_.cause;
  if (busy_.contains(member) && (state_ != State::stopping || (cause && cause->kind == FailureKind::communication)))
    record(std::move(loss), now);
}

void Attempt::signalled(MemberId from, message::Signalled report, const std::optional<message::End>& leaving,
                        Instant now) {
  const auto host = members_.join_of(from).host;
  const auto signal = signal_name(report.signal);
  // A scheduler may signal the workers and the launcher together, and a worker's exit can get here first.
  if (summary_.cause && summary_.cause->signal == report.signal) summary_.cause.reset();
  if (leaving && summary_.leavers.emplace(from, *leaving).second) {
    record({.kind = FailureKind::lost_node,
            .host = host,
            .status = exit_status::job_broken,
            .detail = text("it received {}, and left", signal)},
           now);
  }
  const bool kills = !leaving && report.kill;
  if (!stop_ || (kills && !stop_->kill))
    stop(leaving ? SIGTERM : report.signal, kills, text("{} received {}", host, signal), now);
}

void Attempt::workers_gone(MemberId member) {
  busy_.erase(member);
  if (owing_traces_) owing_traces_->erase(member);
}

void Attempt::stop_as_planned(const std::string& plan, Instant now) {
  summary_.plan = plan;
  stop(SIGTERM, false, plan, now);
}

void Attempt::watch(Instant now) {
  if (!is_running()) return;
  watch_for_a_hang(now);
  const int ready = members_.ready_spares();
  const int nodes = static_cast<int>(members_.order().size());
  // Where a node has finished, the job is about to.
  const int room = std::ssize(busy_) == nodes ? terms_.max_nodes - nodes : 0;
  grow_at_ = ready == 0 || room == 0
                 ? never
                 : std::min(grow_at_, now + from_seconds(ready >= room ? 0 : terms_.last_call_seconds));
  if (now >= grow_at_ && !owing_traces_)
    stop_as_planned(text("the job grows by {}", counted(std::min(ready, room), "node")), now);
}

void Attempt::watch_for_a_hang(Instant now) {
  const Timing timing(terms_.lease_seconds);
  for (const auto& warning : hang_.take_warnings(members_.roster(), busy_)) members_.send_all(message::Notice{warning});
  // A node that we do not hear may be making progress, and is the lease's business.
  const bool hears_all =
      unclaimed_ == 0 &&
      (!timing.has_lease() || std::ranges::none_of(busy_, [this](MemberId id) { return members_.is_silent(id); }));
  const bool hangs = terms_.hang_seconds > 0 && hears_all &&
                     now >= hang_.last_progress() + from_seconds(terms_.hang_seconds) + 2 * timing.heartbeat;
  if (!hangs || owing_traces_) return;
  owing_traces_ = busy_;
  deadline_ = now + traces_time;
  for (const auto id : busy_) outbox_.send(id, message::CollectTraces{number()});
}

void Attempt::tick(Instant now) {
  if (busy_.empty()) return;
  if (is_running() && owing_traces_ && (owing_traces_->empty() || now >= deadline_)) {
    const auto unheard = collect(*owing_traces_, [this](MemberId id) { return members_.join_of(id).host; });
    record(hang_.describe_hang(terms_.hang_seconds, unheard), now);
  }
  if (state_ == State::failing && now >= deadline_ && summary_.cause)
    stop(SIGTERM, false, reason_to_stop(*summary_.cause), now);
}

Instant Attempt::next_tick(Instant now) const {
  return std::min(deadline_ > now ? deadline_ : never, grow_at_ > now ? grow_at_ : never);
}

std::optional<MemberId> Attempt::overdue(Instant now) const {
  return state_ == State::stopping && now >= deadline_ && !busy_.empty() ? std::optional(*busy_.begin()) : std::nullopt;
}

void Attempt::record(Failure failure, Instant now) {
  if (is_running()) {
    state_ = State::failing;
    deadline_ = never;
  }
  if (state_ == State::failing) deadline_ = std::min(deadline_, now + listening_time(failure.kind));
  if (!summary_.cause || failure.kind < summary_.cause->kind) summary_.cause = std::move(failure);
}

void Attempt::stop(int signal, bool kill, const std::string& reason, Instant now) {
  double grace = 0;
  for (const auto& [id, join] : members_.roster().members()) grace = std::max(grace, kill ? 0 : join.grace_seconds);
  state_ = State::stopping;
  grow_at_ = never;
  deadline_ = now + from_seconds(grace) + teardown_margin;
  stop_ = {number(), signal, kill, to_seconds(deadline_ - now), reason};
  members_.send_ranked(*stop_);
}

}  // namespace gpulaunch
