#include "launcher/rendezvous/job.hpp"

#include <csignal>

#include "launcher/base/ranges.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/base/status.hpp"

namespace gpulaunch {
namespace {

constexpr auto attendance_reminder = 30s;
// How long a job that has its nodes waits for its spares too.
constexpr auto spares_time = 5s;
// Beyond the grace period: SIGKILL, the wait for it, and the answer.
constexpr auto teardown_margin = 20s;
constexpr auto examination_time = 15s;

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

Job::Job(const message::Terms& terms, std::uint64_t instance, Instant now)
    : terms_(terms),
      timing_(terms.lease_seconds),
      roster_(terms),
      history_{instance},
      clock_(now),
      now_(now),
      deadline_(now + from_seconds(terms.join_seconds)),
      next_sweep_(now),
      fence_(now),
      born_(now) {}

Actions Job::receive(MemberId from, message::ToServer incoming, Instant now) {
  advance(now);
  if (const auto known = presence_.find(from); known != presence_.end()) known->second.heard = now_;
  if (is_member(from) || std::holds_alternative<message::Join>(incoming)) {
    std::visit([&](auto& content) { on(from, std::move(content)); }, incoming);
  }
  return settle();
}

Actions Job::disconnect(MemberId member, Parting how, Instant now) {
  advance(now);
  const bool may_come_back = how == Parting::broken && timing_.has_lease() && seats_.contains(member);
  if (is_member(member) && !may_come_back) lose(member, "its connection closed", true);
  return settle();
}

Actions Job::tick(Instant now) {
  advance(now);
  return settle();
}

Actions Job::settle() {
  if (now_ >= next_sweep_ && !ended()) {
    next_sweep_ = now_ + timing_.heartbeat;
    sweep();
    if (phase_ == Phase::running && attempt_) watch_attempt(*attempt_);
  }
  if (phase_ == Phase::checking) tick_checking();
  if (attempt_) tick_attempt(*attempt_);
  if (phase_ == Phase::gathering) tick_gathering();
  return std::exchange(actions_, {});
}

Instant Job::next_tick() const {
  if (ended()) return never;
  // All that may wait for a heartbeat does.
  auto next = next_sweep_;
  for (const auto due : {round_ ? round_->next_tick() : deadline_, last_call_, next_announcement_}) {
    if (due > now_) next = std::min(next, due);
  }
  return clock_.real(next);
}

bool Job::is_over() const { return ended() || (roster_.size() == 0 && !attempt_ && now_ >= fence_); }

// Gathering

void Job::attendance_changed() {
  if (phase_ != Phase::gathering) return;
  if (roster_.size() < terms_.min_nodes) {
    last_call_ = never;
  } else if (last_call_ == never) {
    // Those who come later than a restart can join the running job.
    last_call_ = now_ + from_seconds(has_formed_ ? 0 : terms_.last_call_seconds);
  }
  if (roster_.size() >= terms_.max_nodes) last_call_ = std::min(last_call_, now_ + spares_time);
  // Announcements go to everyone, so they get rarer as the job grows.
  next_announcement_ = std::min(next_announcement_, now_ + 1s + roster_.size() * 5ms);
}

void Job::tick_gathering() {
  const bool enough = roster_.size() >= terms_.min_nodes;
  const bool full = roster_.size() >= terms_.max_nodes + terms_.spares;
  if (full || (enough && now_ >= std::min(last_call_, deadline_))) {
    if (now_ < fence_) return;
    if (full && formations_ == 0) actions_.emplace_back(action::CloseDoors{});
    form();
  } else if (has_formed_ && !enough && terms_.all_were_started) {
    end(last_failure_ ? message::End{last_failure_->status, "", last_failure_}
                      : message::End{exit_status::job_broken, "too few nodes are left"});
  } else if (now_ >= deadline_) {
    end({exit_status::job_broken, text("the job did not form {}within {:g} s. {}", has_formed_ ? "again " : "",
                                       terms_.join_seconds, roster_.attendance())});
  } else if (now_ >= next_announcement_) {
    send_all(message::Waiting{roster_.attendance()});
    next_announcement_ = now_ + attendance_reminder;
  }
}

void Job::form() {
  phase_ = Phase::checking;
  has_formed_ = true;
  last_call_ = next_announcement_ = never;
  order_ = roster_.seat();
  seats_.clear();
  message::Lead lead;
  lead.formation = ++formations_;
  lead.expendable = roster_.size() - terms_.min_nodes;
  lead.were_checked = order_ == checked_order_;
  lead.is_restart = history_.attempt >= 0;
  lead.server_is_standalone = terms_.server_is_standalone;
  lead.needs_its_port = timing_.has_lease();
  if (!failure_is_reviewed_) lead.after = last_failure_;
  if (!lead.were_checked) checked_order_.clear();
  for (auto& place : roster_.assign(order_)) {
    const auto id = order_[place.node_rank];
    const auto& join = roster_.members().at(id);
    lead.nodes.push_back({join.host, join.role, join.workers, join.hosts_server, join.node_rank, join.payload});
    place.history = history_;
    seats_[id] = place;
    // Without a lease, it had no heartbeat until now.
    if (!timing_.has_lease()) presence_.at(id) = {now_};
    send(id, std::move(place));
  }
  for (const auto& [id, join] : roster_.members()) {
    if (!seats_.contains(id)) send(id, message::Spare{history_});
  }
  send(order_.front(), std::move(lead));
  await_leader();
}

void Job::regroup(const std::string& reason, const std::optional<Failure>& after) {
  // Half-run checks may have changed the nodes' variables.
  if (phase_ == Phase::checking) checked_order_.clear();
  phase_ = Phase::gathering;
  deadline_ = std::max(now_, fence_) + from_seconds(terms_.join_seconds);
  last_call_ = never;
  round_.reset();
  send_all(message::Regroup{history_, after, reason});
  attendance_changed();
}

// Checking

void Job::await_leader() {
  round_.reset();
  deadline_ = now_ + from_seconds(roster_.members().at(order_.front()).decision_seconds);
}

bool Job::heeds(MemberId from, int formation) const {
  return phase_ == Phase::checking && from == order_.front() && formation == formations_ && !round_;
}

void Job::tick_checking() {
  if (round_) continue_round(round_->tick(now_));
  const auto silent = round_ ? round_->silent_node(now_) : now_ >= deadline_ ? std::optional(0) : std::nullopt;
  if (silent) lose(order_[*silent], "it stopped answering during the checks", true);
}

void Job::on(MemberId from, message::OpenRound request) {
  if (!heeds(from, request.formation)) return;
  if (!Round::is_valid(request, static_cast<int>(order_.size()))) {
    lose(from, "it asked for an impossible round", true);
    return;
  }
  continue_round(round_.emplace(++rounds_, std::move(request), now_).take_tasks());
}

void Job::on(MemberId from, message::Offer offer) {
  if (!round_ || round_->number() != offer.round || !seats_.contains(from)) return;
  continue_round(round_->offer(seats_.at(from).node_rank, std::move(offer.payload)));
}

void Job::on(MemberId from, message::Result result) {
  if (!round_ || round_->number() != result.round || !seats_.contains(from)) return;
  continue_round(round_->finish(seats_.at(from).node_rank, std::move(result), now_));
}

void Job::continue_round(Round::Mail mail) {
  for (auto& [rank, outgoing] : mail) send(order_[rank], std::move(outgoing));
  if (!round_ || !round_->complete()) return;
  send(order_.front(), round_->take_results());
  await_leader();
}

void Job::on(MemberId from, const message::Verdict& verdict) {
  if (!heeds(from, verdict.formation)) return;
  verdict_ = verdict;
  failure_is_reviewed_ = true;
  if (!verdict.earlier_checks_stand) findings_payload_ = verdict.payload;
  send_seated(message::Checked{verdict.payload});
  if (verdict.status == exit_status::check_failed && history_.attempt >= 0) {
    end({exit_status::job_broken, "a check failed, so the job could not restart"});
  } else if (verdict.status != exit_status::success || !verdict.run) {
    end({verdict.status, verdict.reason});
  } else if (!verdict.exclude.empty()) {
    leave_out(verdict.exclude);
  } else {
    start_attempt();
  }
}

void Job::leave_out(const std::vector<int>& ranks) {
  for (const int rank : ranks) {
    if (rank < 0 || rank >= std::ssize(order_) || !is_member(order_[rank])) continue;
    send(order_[rank],
         message::End{
             exit_status::check_failed, "this node failed a check and is left out of the job", {}, false, true});
    forget(order_[rank]);
  }
  if (roster_.size() >= terms_.min_nodes) {
    regroup("");
  } else {
    end({exit_status::check_failed, "too few nodes passed the checks"});
  }
}

// Running

void Job::start_attempt() {
  phase_ = Phase::running;
  deadline_ = never;
  has_started_ = true;
  checked_order_ = order_;
  attempt_.emplace(++history_.attempt, now_).busy = {order_.begin(), order_.end()};
  if (verdict_.store == message::StorePlace::on_this_port) actions_.emplace_back(action::ReleasePort{});
  if (verdict_.store == message::StorePlace::served) actions_.emplace_back(action::ResetStore{});
  send_seated(message::Start{history_});
}

void Job::watch_attempt(Attempt& attempt) {
  for (const auto& warning : attempt.vigil.take_warnings(roster_, attempt.busy)) send_all(message::Notice{warning});
  // A node that we do not hear may be making progress, and is the lease's business.
  const bool hears_all =
      attempt.unclaimed == 0 && (!timing_.has_lease() || std::ranges::none_of(attempt.busy, [this](MemberId id) {
        return presence_.at(id).named_as_silent;
      }));
  const bool hangs = terms_.hang_seconds > 0 && hears_all &&
                     now_ >= attempt.vigil.last_progress() + from_seconds(terms_.hang_seconds) + 2 * timing_.heartbeat;
  if (hangs && !attempt.examined) {
    attempt.examined = attempt.busy;
    deadline_ = now_ + examination_time;
    for (const auto id : attempt.busy) send(id, message::Examine{attempt.number});
  }

  const auto ready = std::ranges::count_if(
      presence_, [this](const auto& entry) { return entry.second.fit && !seats_.contains(entry.first); });
  // Where a node has finished, the job is about to.
  const auto room = attempt.busy.size() == order_.size() ? terms_.max_nodes - std::ssize(order_) : 0;
  last_call_ = ready == 0 || room == 0
                   ? never
                   : std::min(last_call_, now_ + from_seconds(ready >= room ? 0 : terms_.last_call_seconds));
  if (now_ < last_call_ || attempt.examined) return;
  attempt.plan = text("the job grows by {}", counted(std::min(ready, room), "node"));
  stop(attempt, SIGTERM, false, attempt.plan);
}

void Job::tick_attempt(Attempt& attempt) {
  if (attempt.unclaimed > 0 && now_ >= claims_end_) {
    attempt.unclaimed = 0;
    record(attempt, {.kind = FailureKind::lost_node,
                     .host = text("of rank {}", std::ranges::find(order_, 0) - order_.begin()),
                     .status = exit_status::job_broken,
                     .detail = "it did not come back after the server restarted"});
  }
  if (phase_ == Phase::running && attempt.examined && (attempt.examined->empty() || now_ >= deadline_)) {
    const auto unheard = collect(*attempt.examined, [this](MemberId id) { return roster_.members().at(id).host; });
    if (!attempt.busy.empty()) record(attempt, attempt.vigil.describe_hang(terms_.hang_seconds, unheard));
  }
  if (phase_ == Phase::failing && now_ >= deadline_ && !attempt.busy.empty() && attempt.cause)
    stop(attempt, SIGTERM, false, reason_to_stop(*attempt.cause));
  while (phase_ == Phase::stopping && now_ >= deadline_ && !attempt.busy.empty())
    lose(*attempt.busy.begin(), "it did not confirm that its workers had stopped", false);
  if (!attempt.busy.empty() || attempt.unclaimed > 0) return;
  const auto over = std::move(attempt);
  attempt_.reset();
  conclude(over);
}

void Job::on(MemberId from, message::Traces traces) {
  if (attempt_ && traces.attempt == attempt_->number && attempt_->examined && attempt_->examined->erase(from) > 0)
    attempt_->vigil.add(roster_.members().at(from).host, std::move(traces));
}

void Job::on(MemberId from, message::WorkerFailed report) {
  if (!attempt_ || report.attempt != attempt_->number || !attempt_->busy.contains(from) || interruption_) return;
  // Workers lose their peers when those were told to stop a moment sooner.
  if (attempt_->plan.empty() || report.failure.kind != FailureKind::communication)
    record(*attempt_, std::move(report.failure));
}

void Job::record(Attempt& attempt, Failure failure) {
  if (phase_ == Phase::running) {
    phase_ = Phase::failing;
    deadline_ = never;
  }
  if (phase_ == Phase::failing) deadline_ = std::min(deadline_, now_ + listening_time(failure.kind));
  if (!attempt.cause || failure.kind < attempt.cause->kind) attempt.cause = std::move(failure);
}

void Job::on(MemberId from, message::WorkersGone report) {
  if (!attempt_ || report.attempt != attempt_->number) return;
  attempt_->busy.erase(from);
  if (attempt_->examined) attempt_->examined->erase(from);
}

void Job::on(MemberId from, message::Signalled report) {
  if (ended() || report.signal < 1 || report.signal >= NSIG) return;
  const auto join = roster_.members().at(from);
  const auto reason = text("{} received {}", join.host, signal_name(report.signal));
  message::End stopped{exit_status::from_signal(report.signal), "stopped: " + reason};
  const bool is_needed =
      seats_.contains(from) && terms_.min_nodes == terms_.max_nodes && roster_.size() <= terms_.min_nodes;
  const bool stops_all = interruption_ || join.hosts_server || terms_.all_were_started || is_needed ||
                         (seats_.contains(from) && !may_restart_after(FailureKind::lost_node));
  if (stops_all && !interruption_) interruption_ = stopped;
  stopped.left_out = true;
  if (!attempt_ && interruption_) {
    end(*interruption_);
  } else if (!stops_all && (!attempt_ || !seats_.contains(from))) {
    send(from, stopped);
    lose(from, text("it received {}", signal_name(report.signal)), true);
  } else if (attempt_) {
    auto& attempt = *attempt_;
    // A scheduler may signal the workers and the launcher together, and a worker's exit can get here first.
    if (attempt.cause && attempt.cause->signal == report.signal) attempt.cause.reset();
    if (!stops_all && attempt.leavers.emplace(from, stopped).second)
      record(attempt, {.kind = FailureKind::lost_node,
                       .host = join.host,
                       .status = exit_status::job_broken,
                       .detail = text("it received {}, and left", signal_name(report.signal))});
    if (!attempt.stop || (stops_all && report.kill && !attempt.stop->kill))
      stop(attempt, stops_all ? report.signal : SIGTERM, stops_all && report.kill, reason);
  }
}

void Job::stop(Attempt& attempt, int signal, bool kill, const std::string& reason) {
  double grace = 0;
  for (const auto& [id, join] : roster_.members()) grace = std::max(grace, kill ? 0 : join.grace_seconds);
  phase_ = Phase::stopping;
  last_call_ = never;
  deadline_ = now_ + from_seconds(grace) + teardown_margin;
  attempt.stop = {attempt.number, signal, kill, to_seconds(deadline_ - now_), reason};
  send_seated(*attempt.stop);
}

bool Job::may_restart_after(FailureKind kind) const {
  if (terms_.max_restarts) return history_.restarts < *terms_.max_restarts;
  return kind == FailureKind::lost_node && terms_.can_regroup();
}

void Job::conclude(const Attempt& attempt) {
  concluded_ = attempt.number;
  const auto& cause = attempt.cause;
  if (cause) last_failure_ = cause;
  for (const auto& [id, ending] : interruption_ ? decltype(attempt.leavers)() : attempt.leavers) {
    send(id, ending);
    forget(id);
  }
  if (interruption_ && (!cause || !attempt.leavers.empty())) {
    end(*interruption_);
  } else if (cause && (interruption_ || !may_restart_after(cause->kind) ||
                       (terms_.all_were_started && roster_.size() < terms_.min_nodes))) {
    end({cause->status, "", cause});
  } else if (cause) {
    failure_is_reviewed_ = false;
    ++history_.restarts;
    regroup(terms_.max_restarts ? text("restarting every worker ({} of {})", history_.restarts, *terms_.max_restarts)
                                : "restarting every worker",
            cause);
  } else if (attempt.plan.empty()) {
    end({});
  } else if (terms_.can_regroup()) {
    regroup("restarting every worker: " + attempt.plan);
  } else {
    end({exit_status::job_broken, attempt.plan});
  }
}

void Job::end(const message::End& ending) {
  phase_ = Phase::ended;
  ending_ = ending;
  round_.reset();
  attempt_.reset();
  // Node rank 0 first, since it speaks for its console.
  auto everyone = order_;
  std::erase_if(everyone, [this](MemberId id) { return !seats_.contains(id); });
  for (const auto id : roster_.in_order()) {
    if (!seats_.contains(id)) everyone.push_back(id);
  }
  std::set<std::string> consoles;
  for (const auto id : everyone) {
    const auto& console = roster_.members().at(id).console;
    auto theirs = ending;
    theirs.told_by_another = !console.empty() && (presence_.at(id).named_as_silent || !consoles.insert(console).second);
    send(id, std::move(theirs));
  }
}

void Job::send(MemberId to, message::ToAgent outgoing) { actions_.emplace_back(action::Send{to, std::move(outgoing)}); }

void Job::send_all(const message::ToAgent& outgoing) {
  for (const auto& [id, join] : roster_.members()) send(id, outgoing);
}

void Job::send_seated(const message::ToAgent& outgoing) {
  for (const auto& [id, seat] : seats_) send(id, outgoing);
}

}  // namespace gpulaunch
