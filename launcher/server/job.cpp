#include "launcher/server/job.hpp"

#include <csignal>
#include "launcher/base/ranges.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/base/status.hpp"
#include "launcher/diagnosis/cause.hpp"

namespace gpulaunch {
namespace {

constexpr auto announcement_interval = 30s;
// How long a job that has its nodes waits for its spares too.
constexpr auto spares_time = 5s;
// A worker's own error within this time would most likely come again at once.
constexpr auto quick_death = 10s;

// The first restart is at once.
Duration pause_after(int quick_deaths) {
  return quick_deaths < 2 ? 0ms : 500ms * (1U << std::min(quick_deaths - 2U, 3U));
}

void tally_ranks(const Attempt::Summary& attempt, StopReport& report) {
  const std::array tallies{&report.in_time, &report.no_handler, &report.failed, &report.killed};
  for (const auto& [end, ranks] : attempt.ranks_by_end) *tallies.at(static_cast<std::size_t>(end)) = tally_of(ranks);
}

}  // namespace

Job::Job(message::Terms terms, std::uint64_t instance, Instant now)
    : terms_(std::move(terms)),
      timing_(terms_.lease_seconds),
      clock_(now),
      now_(now),
      created_(now),
      next_sweep_(now),
      members_(terms_, outbox_),
      history_{instance},
      join_deadline_(now + from_seconds(terms_.join_seconds)),
      fence_(now) {}

void Job::advance(Instant now) {
  const auto before = std::exchange(now_, clock_.read(now, timing_.heartbeat));
  auto* use = before < pause_end_ ? &spent_.restarting : &spent_.waiting;
  if (checking_) use = &spent_.checking;
  if (attempt_) use = attempt_->is_running() ? &spent_.running : &spent_.restarting;
  *use += to_seconds(now_ - before);
}

Actions Job::receive(MemberId from, message::ToServer incoming, Instant now) {
  advance(now);
  members_.hear(from, now_);
  if (is_member(from) || std::holds_alternative<message::Join>(incoming)) {
    std::visit([&](auto& content) { on(from, std::move(content)); }, incoming);
  }
  return take_actions();
}

Actions Job::disconnect(MemberId member, Disconnect how, Instant now) {
  advance(now);
  const bool may_come_back = how == Disconnect::broken && timing_.has_lease() && members_.has_rank(member);
  if (is_member(member) && !may_come_back && !leaves_a_successor(member)) lose(member, "its connection closed", true);
  return take_actions();
}

Actions Job::tick(Instant now) {
  advance(now);
  return take_actions();
}

Actions Job::take_actions() {
  if (now_ >= next_sweep_ && !ended()) {
    next_sweep_ = now_ + timing_.heartbeat;
    for (const auto id : members_.sweep(now_)) lose(id, text("it was silent for {:g} s", terms_.lease_seconds), true);
    if (attempt_) attempt_->watch(now_);
  }
  if (const auto late = checking_ ? checking_->tick(now_) : std::nullopt)
    lose(*late, "it stopped answering during the checks", true);
  if (attempt_) tick_attempt();
  if (is_gathering()) tick_gathering();
  return outbox_.take();
}

Instant Job::next_tick() const {
  if (ended()) return never;
  // All that may wait for a heartbeat does.
  auto next = next_sweep_;
  const auto consider = [&](Instant due) { next = due > now_ ? std::min(next, due) : next; };
  if (checking_) consider(checking_->next_tick());
  if (attempt_) consider(attempt_->next_tick(now_));
  if (is_gathering())
    std::ranges::for_each(std::array{join_deadline_, last_call_, next_announcement_, pause_end_, doom_at_}, consider);
  return clock_.real(next);
}

bool Job::is_over() const { return ended() || (members_.size() == 0 && !attempt_ && now_ >= fence_); }

void Job::on(MemberId from, message::Ping ping) {
  outbox_.send(from, message::Pong{ping.sent_at});
  if (attempt_) attempt_->hear(from, std::move(ping.progress), now_);
}

void Job::on(MemberId from, message::SpareReady /*ready*/) { members_.mark_ready(from); }

// Gathering

void Job::members_changed() {
  if (!is_gathering()) return;
  if (members_.usable() < terms_.min_nodes) {
    last_call_ = never;
  } else if (last_call_ == never) {
    // Those who come later than a restart can join the running job.
    last_call_ = now_ + from_seconds(has_formed_ ? 0 : terms_.last_call_seconds);
  }
  if (members_.usable() >= terms_.max_nodes) last_call_ = std::min(last_call_, now_ + spares_time);
  // Announcements go to everyone, so they get rarer as the job grows.
  next_announcement_ = std::min(next_announcement_, now_ + 1s + members_.size() * 5ms);
}

bool Job::has_its_host() const {
  return terms_.server_is_standalone || std::ranges::any_of(members_.roster().members(), [](const auto& member) {
           return member.second.hosts_server;
         });
}

void Job::tick_gathering() {
  const bool enough = members_.usable() >= terms_.min_nodes;
  const bool all_are_here = members_.size() >= terms_.max_nodes + terms_.spares;
  const bool full = all_are_here && (terms_.all_were_started ? enough : members_.usable() >= terms_.max_nodes);
  // The hosting node must hear it, and may be the last to join.
  if (doom_ && !full && now_ >= doom_at_ && has_its_host()) {
    end(*doom_);
  } else if (full || (enough && now_ >= std::min(last_call_, join_deadline_))) {
    // A node that has come back to host the job is the last to join it.
    if (now_ < std::max(fence_, pause_end_) || (claims_end_ && !has_its_host())) return;
    if (full && formations_ == 0) outbox_.add(action::JobIsFull{});
    form();
  } else if (has_formed_ && !enough && terms_.all_were_started) {
    end(last_failure_ ? message::End{last_failure_->status, "", last_failure_}
                      : message::End{exit_status::job_broken, "too few nodes are left"});
  } else if (all_are_here && terms_.all_were_started) {
    end({exit_status::job_broken, "the job cannot form. " + members_.roster().who_is_here()});
  } else if (now_ >= join_deadline_) {
    end({exit_status::job_broken, text("the job did not form {}within {:g} s. {}", has_formed_ ? "again " : "",
                                       terms_.join_seconds, members_.roster().who_is_here())});
  } else if (now_ >= next_announcement_) {
    members_.send_all(message::Waiting{members_.roster().who_is_here()});
    next_announcement_ = now_ + announcement_interval;
  }
}

void Job::form() {
  has_formed_ = true;
  doom_.reset();
  members_.assign_ranks(history_, now_);
  message::Lead lead;
  lead.formation = ++formations_;
  lead.expendable = members_.roster().segments().expendable(terms_.min_nodes);
  lead.segment = terms_.segment;
  lead.were_checked = members_.order() == checked_order_;
  lead.is_restart = history_.attempt >= 0;
  lead.server_is_standalone = terms_.server_is_standalone;
  lead.needs_its_port = timing_.has_lease();
  if (!failure_is_reviewed_) lead.after = last_failure_;
  if (!lead.were_checked) checked_order_.clear();
  checking_.emplace(members_, outbox_, std::move(lead), rounds_, now_);
}

void Job::regroup(const std::string& reason, const std::optional<Failure>& after) {
  // Half-run checks may have changed the nodes' variables.
  if (checking_) checked_order_.clear();
  checking_.reset();
  attempt_.reset();
  join_deadline_ = std::max(now_, fence_) + from_seconds(terms_.join_seconds);
  last_call_ = next_announcement_ = never;
  members_.send_regroup({history_, after, reason, spent_});
  members_changed();
}

// Checking

void Job::on(MemberId from, message::OpenRound request) {
  if (checking_ && checking_->awaits(from, request.formation) && !checking_->open(std::move(request), now_))
    lose(from, "it asked for an impossible round", true);
}

void Job::on(MemberId from, message::Offer offer) {
  if (checking_) checking_->take(from, std::move(offer), now_);
}

void Job::on(MemberId from, message::Result result) {
  if (checking_) checking_->take(from, std::move(result), now_);
}

void Job::on(MemberId from, const message::Verdict& verdict) {
  if (!checking_ || !checking_->awaits(from, verdict.formation)) return;
  verdict_ = verdict;
  failure_is_reviewed_ = true;
  if (!verdict.earlier_checks_stand) findings_payload_ = verdict.payload;
  members_.send_ranked(message::Checked{verdict.payload});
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
  const auto& order = members_.order();
  const message::End left_out{
      exit_status::check_failed, "this node failed a check and is left out of the job", {}, false, true};
  for (const int rank : ranks) {
    if (rank < 0 || rank >= std::ssize(order) || !is_member(order[rank])) continue;
    outbox_.send(order[rank], left_out);
    forget(order[rank]);
  }
  if (members_.usable() >= terms_.min_nodes) {
    regroup("");
  } else {
    end({exit_status::check_failed, "too few nodes passed the checks"});
  }
}

// The attempt

void Job::start_attempt() {
  checking_.reset();
  has_started_ = true;
  checked_order_ = members_.order();
  attempt_.emplace(terms_, members_, outbox_, ++history_.attempt, 0, now_);
  if (verdict_.store == message::StorePlace::on_this_port) outbox_.add(action::ReleasePort{});
  if (verdict_.store == message::StorePlace::served) outbox_.add(action::ResetStore{});
  members_.send_ranked(message::Start{history_, spent_});
}

void Job::on(MemberId from, message::Evidence evidence) {
  if (attempt_) attempt_->take(from, std::move(evidence));
}

void Job::on(MemberId from, message::Seen seen) {
  if (attempt_) attempt_->take(from, std::move(seen), now_);
}

void Job::on(MemberId from, message::Monitored monitored) {
  if (attempt_) attempt_->take(from, std::move(monitored));
}

Actions Job::take_stacks(Instant now) {
  advance(now);
  if (attempt_) attempt_->take_stacks(now_);
  return take_actions();
}

void Job::take_awaited_keys(std::vector<AwaitedKey> keys) {
  if (attempt_) attempt_->take(std::move(keys));
}

void Job::on(MemberId from, message::WorkerFailed report) {
  if (attempt_ && report.attempt == attempt_->number() && !interruption_)
    attempt_->worker_failed(from, std::move(report.failure), now_);
}

void Job::on(MemberId from, message::WorkersGone report) {
  if (attempt_ && report.attempt == attempt_->number()) attempt_->workers_ended(from, std::move(report.ends), now_);
}

void Job::on(MemberId from, const message::Signalled& report) {
  if (ended() || report.signal < 1 || report.signal >= NSIG) return;
  const auto& join = members_.join_of(from);
  const bool has_rank = members_.has_rank(from);
  auto stopped = ending_after(report, join.host);
  const bool is_needed = has_rank && terms_.min_nodes == terms_.max_nodes && members_.size() <= terms_.min_nodes;
  const bool stops_all = interruption_ || join.hosts_server || terms_.all_were_started || is_needed ||
                         (has_rank && (report.planned || !may_restart_after(FailureKind::lost_node)));
  if (stops_all && !interruption_) interruption_ = stopped;
  stopped.left_out = true;
  if (!attempt_ && interruption_) {
    end(*interruption_);
  } else if (!stops_all && (!attempt_ || !has_rank)) {
    outbox_.send(from, stopped);
    lose(from, text("{} {}", signalled_node_detail, signal_name(report.signal)), true);
  } else if (attempt_) {
    attempt_->signalled(from, report, stops_all ? std::nullopt : std::optional(stopped), now_);
  }
}

void Job::tick_attempt() {
  auto& attempt = *attempt_;
  if (claims_end_ && now_ >= *claims_end_) attempt.give_up_claims(now_);
  attempt.tick(now_);
  // The agent beside this server may be frozen. Where no attempt follows, the other nodes need not wait for it.
  const auto& cause = attempt.summary().cause;
  if (attempt.stop_order() && attempt.busy().size() == 1 &&
      (interruption_ || (cause && !may_restart_after(cause->kind)))) {
    const auto last = *attempt.busy().begin();
    if (members_.join_of(last).hosts_server && members_.is_silent(last)) attempt.workers_gone(last);
  }
  while (const auto late = attempt.overdue(now_)) lose(*late, "it did not confirm that its workers had stopped", false);
  if (!attempt.is_over()) return;
  // A monitor may have seen the cause.
  attempt.pass_on(now_);
  conclude(attempt.conclude());
}

bool Job::may_restart_after(FailureKind kind) const {
  if (terms_.max_restarts) return history_.restarts < *terms_.max_restarts;
  return kind == FailureKind::lost_node && terms_.can_regroup();
}

void Job::conclude(const Attempt::Summary& attempt) {
  concluded_ = attempt.number;
  const auto& cause = attempt.cause;
  if (cause) {
    last_failure_ = cause;
    remember_failure(causes_, *cause, attempt.number);
  }
  quick_deaths_ = cause && cause->kind == FailureKind::error && attempt.lasted < quick_death ? quick_deaths_ + 1 : 0;
  for (const auto& [id, ending] : interruption_ ? decltype(attempt.leavers)() : attempt.leavers) {
    outbox_.send(id, ending);
    forget(id);
  }
  const bool time_is_up = interruption_ && interruption_->stop;
  if (time_is_up) tally_ranks(attempt, *interruption_->stop);
  // A job that would have restarted is only unfinished.
  if (interruption_ && (!cause || !attempt.leavers.empty() || (time_is_up && may_restart_after(cause->kind)))) {
    end(*interruption_);
  } else if (cause && (interruption_ || !may_restart_after(cause->kind) ||
                       (terms_.all_were_started && members_.usable() < terms_.min_nodes))) {
    message::End failed{cause->status, "", cause};
    if (!interruption_ && terms_.max_restarts == history_.restarts) failed.spent_restarts = history_.restarts;
    end(failed);
  } else if (cause) {
    const auto pause = pause_after(quick_deaths_);
    pause_end_ = now_ + pause;
    failure_is_reviewed_ = false;
    ++history_.restarts;
    regroup(
        text("restarting every worker{}{}",
             terms_.max_restarts ? text(" ({} of {})", history_.restarts, *terms_.max_restarts) : "",
             pause > 0s ? text(" in {:g} s, as {} attempts in a row failed at once", to_seconds(pause), quick_deaths_)
                        : ""),
        cause);
  } else if (attempt.plan.empty()) {
    end({});
  } else if (terms_.can_regroup()) {
    regroup("restarting every worker: " + attempt.plan);
  } else {
    end({exit_status::job_broken, attempt.plan});
  }
}

void Job::end(message::End ending) {
  if (ending.status != exit_status::success && history_.restarts > 0) ending.causes = causes_;
  ending.spent = spent_;
  ending.has_restarted = history_.attempt > 0;
  ending_ = ending;
  checking_.reset();
  attempt_.reset();
  members_.send_ending(ending);
}

message::JobView Job::view() const {
  const char* phase = ended() ? "ended" : "gathering";
  if (checking_) phase = "checking";
  if (attempt_) phase = attempt_->is_running() ? "running" : "stopping";
  message::JobView view{terms_.run_id,    phase, history_.attempt, history_.restarts, {}, last_failure_,
                        findings_payload_};
  for (const auto id : members_.roster().in_order()) {
    const auto& join = members_.join_of(id);
    auto& node = view.nodes.emplace_back(
        message::NodeView{join.host, is_gathering() ? "waiting" : "spare", {}, {}, join.workers});
    if (members_.has_rank(id) && !is_gathering()) {
      node.state = attempt_ && !attempt_->busy().contains(id) ? "finished" : phase;
      node.node_rank = members_.place_of(id).node_rank;
      node.first_rank = members_.place_of(id).first_rank;
    }
    if (members_.is_silent(id)) node.state = "silent";
    if (attempt_) node.why_no_profiler = attempt_->job_watch().why_no_profiler(id);
  }
  if (attempt_) attempt_->job_watch().describe(view);
  std::ranges::stable_sort(view.nodes, {},
                           [](const message::NodeView& node) { return node.node_rank.value_or(INT32_MAX); });
  return view;
}

}  // namespace gpulaunch
