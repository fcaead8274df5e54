#include "launcher/server/attempt.hpp"

#include <csignal>
#include "launcher/base/durations.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/base/status.hpp"
#include "launcher/diagnosis/cause.hpp"

namespace gpulaunch {
namespace {

// Beyond the grace period: SIGKILL, the wait for it, and the answer.
constexpr auto teardown_margin = 20s;
// For the evidence. A crash needs only the stacks, and must reach the console within a second.
constexpr double crash_evidence_seconds = 0.4;
constexpr double wait_evidence_seconds = 2;
constexpr double hang_evidence_seconds = 15;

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
  if (cause.kind == FailureKind::lost_node) return text("lost {}", cause.host);
  return text("rank {} on {} {}{}", cause.rank, cause.host,
              cause.kind == FailureKind::communication ? "lost contact with its peers, and " : "", cause.detail);
}

}  // namespace

Attempt::Attempt(const message::Terms& terms, Members& members, Outbox& outbox, int number, int unclaimed, Instant now)
    : terms_(terms),
      members_(members),
      outbox_(outbox),
      summary_{number},
      unclaimed_(unclaimed),
      started_(now),
      progress_(number, now),
      watch_(members, outbox, number, now) {
  if (unclaimed == 0) busy_ = {members.order().begin(), members.order().end()};
}

bool Attempt::claim(MemberId id, const message::Assigned& place) {
  if (unclaimed_ == 0 || !members_.claim(id, place)) return false;
  busy_.insert(id);
  --unclaimed_;
  return true;
}

void Attempt::lose_host(const std::string& host, Instant now) {
  --unclaimed_;
  record({.kind = FailureKind::lost_node,
          .host = host,
          .status = exit_status::job_broken,
          .detail = "it hosted the rendezvous, and has been started again"},
         now);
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

void Attempt::hear(MemberId from, message::Progress progress, Instant now) {
  if (progress.attempt == number() && busy_.contains(from))
    watch_.hear(from, std::exchange(progress.ranks, {}), std::move(progress.why_no_profiler), now);
  progress_.hear(from, std::move(progress), now);
}

void Attempt::take(MemberId from, message::Monitored monitored) {
  if (monitored.attempt == number() && members_.has_rank(from)) watch_.take(from, std::move(monitored.findings));
}

void Attempt::take(MemberId from, message::Evidence evidence) {
  if (evidence.attempt == number() && busy_.contains(from)) inquiry_.take(from, std::move(evidence));
}

void Attempt::worker_failed(MemberId from, Failure failure, Instant now) {
  // Workers lose their peers when those were told to stop a moment sooner.
  if (!busy_.contains(from) || (!summary_.plan.empty() && failure.kind == FailureKind::communication)) return;
  if (terms_.takes_evidence && state_ != State::stopping) {
    const bool compares_calls = needs_collectives(failure);
    inquiry_.ask(busy_, {number(), compares_calls ? wait_evidence_seconds : crash_evidence_seconds, compares_calls},
                 outbox_, now);
  }
  record(std::move(failure), now);
}

// A node whose workers have finished takes nothing with it, and one lost during a stop did not cause that stop, unless
// all that we know is that others lost contact.
void Attempt::node_failed(MemberId member, Failure loss, Instant now) {
  const auto& cause = summary_.cause;
  if (busy_.contains(member) && (state_ != State::stopping || (cause && cause->kind == FailureKind::communication)))
    record(std::move(loss), now);
}

void Attempt::signalled(MemberId from, const message::Signalled& report, const std::optional<message::End>& leaving,
                        Instant now) {
  const auto host = members_.join_of(from).host;
  const auto signal = signal_name(report.signal);
  // A scheduler may signal the workers and the launcher together, and a worker's exit can get here first.
  if (!report.planned && summary_.cause && summary_.cause->signal == report.signal) summary_.cause.reset();
  if (leaving && summary_.leavers.emplace(from, *leaving).second) {
    record({.kind = FailureKind::lost_node,
            .host = host,
            .status = exit_status::job_broken,
            .detail = text("{} {}, and left", signalled_node_detail, signal)},
           now);
  }
  const bool kills = !leaving && report.kill;
  if (stop_ && (!kills || stop_->kill)) return;
  const auto& planned = report.planned;
  stop(leaving ? message::Signalled{SIGTERM} : report,
       planned
           ? text("{}, {}. They have {} to save", signal, planned->reason, describe_duration(planned->grace_seconds))
           : text("{} received {}", host, signal),
       now);
}

void Attempt::workers_ended(MemberId member, std::vector<StopEnd> ends, Instant now) {
  if (!busy_.contains(member)) return workers_gone(member);
  const auto workers = static_cast<std::size_t>(members_.join_of(member).workers);
  if (is_running() && ends.empty()) ends.resize(workers, StopEnd::in_time);
  ends.resize(std::min(ends.size(), workers));
  for (int rank = members_.place_of(member).first_rank; const auto end : ends)
    summary_.ranks_by_end[end].push_back(rank++);
  if (state_ != State::stopping && terms_.takes_evidence) {
    inquiry_.node_finished(members_.place_of(member), members_.join_of(member), now);
    watch_.workers_ended(member);
  }
  workers_gone(member);
}

void Attempt::workers_gone(MemberId member) {
  busy_.erase(member);
  if (state_ != State::stopping) inquiry_.excuse(member);
}

void Attempt::stop_as_planned(const std::string& plan, Instant now) {
  summary_.plan = plan;
  stop({SIGTERM}, plan, now);
}

void Attempt::watch(Instant now) {
  pass_on(now);
  if (!is_running()) return;
  watch_.sweep(now);
  watch_for_a_hang(now);
  const int ready = members_.ready_spares();
  const int nodes = static_cast<int>(members_.order().size());
  // Where a node has finished, the job is about to.
  const int room = std::ssize(busy_) == nodes ? terms_.max_nodes - nodes : 0;
  grow_at_ = ready == 0 || room == 0
                 ? never
                 : std::min(grow_at_, now + from_seconds(ready >= room ? 0 : terms_.last_call_seconds));
  if (now >= grow_at_ && !inquiry_.has_asked())
    stop_as_planned(text("the job grows by {}", counted(std::min(ready, room), "node")), now);
}

void Attempt::watch_for_a_hang(Instant now) {
  const Timing timing(terms_.lease_seconds);
  for (const auto& warning : progress_.take_warnings(members_.roster(), busy_))
    members_.send_all(message::Notice{warning});
  // A node that we do not hear may be making progress, and is the lease's business.
  const bool hears_all =
      unclaimed_ == 0 &&
      (!timing.has_lease() || std::ranges::none_of(busy_, [this](MemberId id) { return members_.is_silent(id); }));
  // What is printed meanwhile does not help a rank that waits in a collective.
  const auto last_progress =
      watch_.longest_wait() >= terms_.hang_seconds ? progress_.last_collective() : progress_.last_progress();
  const bool times_out =
      terms_.hang_seconds > 0 && now >= last_progress + from_seconds(terms_.hang_seconds) + 2 * timing.heartbeat;
  if (!hears_all || inquiry_.has_asked() || (!times_out && watch_.why_hopeless().empty())) return;
  why_it_hangs_ = times_out ? text("no worker made progress for {:g} s", terms_.hang_seconds) : watch_.why_hopeless();
  inquiry_.ask(busy_, {number(), hang_evidence_seconds, true, true}, outbox_, now);
}

void Attempt::tick(Instant now) {
  if (busy_.empty()) return;
  if (is_running() && inquiry_.has_asked() && inquiry_.is_over(now)) {
    record({.kind = FailureKind::hang, .status = exit_status::job_broken, .detail = why_it_hangs_}, now);
  }
  const auto& cause = summary_.cause;
  if (state_ == State::failing && now >= deadline_ && cause &&
      (inquiry_.is_over(now) || cause->kind == FailureKind::lost_node))
    stop({SIGTERM}, reason_to_stop(*cause), now);
}

Attempt::Summary Attempt::conclude() const {
  auto summary = summary_;
  if (summary.cause) summary.cause = find_cause(std::move(*summary.cause), inquiry_.evidence(members_));
  return summary;
}

Instant Attempt::next_tick(Instant now) const {
  const auto if_ahead = [now](Instant due) { return due > now ? due : never; };
  return std::min({if_ahead(deadline_), if_ahead(grow_at_), if_ahead(inquiry_.deadline())});
}

std::optional<MemberId> Attempt::overdue(Instant now) const {
  return state_ == State::stopping && now >= deadline_ && !busy_.empty() ? std::optional(*busy_.begin()) : std::nullopt;
}

void Attempt::record(Failure failure, Instant now) {
  if (is_running()) {
    state_ = State::failing;
    summary_.lasted = now - started_;
    deadline_ = never;
  }
  if (state_ == State::failing) deadline_ = std::min(deadline_, now + listening_time(failure.kind));
  if (!summary_.cause || failure.kind < summary_.cause->kind) summary_.cause = std::move(failure);
}

void Attempt::stop(const message::Signalled& how, const std::string& reason, Instant now) {
  const auto& [signal, kill, planned] = how;
  double grace = 0;
  for (const auto& [id, join] : members_.roster().members()) grace = std::max(grace, kill ? 0 : join.grace_seconds);
  state_ = State::stopping;
  grow_at_ = never;
  deadline_ = now + from_seconds(planned ? planned->grace_seconds : grace) + teardown_margin;
  stop_ = {number(), signal, kill, to_seconds(deadline_ - now), reason, planned};
  members_.send_ranked(*stop_);
}

}  // namespace gpulaunch
