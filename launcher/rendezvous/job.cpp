#include "launcher/rendezvous/job.hpp"

#include <csignal>

#include "launcher/base/signals.hpp"
#include "launcher/base/status.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {
namespace {

constexpr auto attendance_reminder = 30s;
// Beyond the grace period: SIGKILL, the wait for it, and the answer.
constexpr auto teardown_margin = 20s;

// The first exit is often a victim's. The less a failure explains, the longer we listen for a better one.
Duration listening_time(FailureKind kind) {
  switch (kind) {
    case FailureKind::lost_node:
    case FailureKind::killed:
      return 0s;
    case FailureKind::error:
    case FailureKind::unfinished_error:
      return 200ms;
    case FailureKind::communication:
      break;
  }
  return 3s;
}

}  // namespace

Job::Job(const message::Terms& terms, Instant now)
    : terms_(terms), roster_(terms), now_(now), deadline_(now + from_seconds(terms.join_seconds)) {}

Actions Job::receive(MemberId from, message::ToServer incoming, Instant now) {
  now_ = now;
  // A stranger may only join, and a member may do anything else.
  if (is_member(from) != std::holds_alternative<message::Join>(incoming)) {
    std::visit([&](auto& content) { on(from, std::move(content)); }, incoming);
  }
  return tick(now);
}

Actions Job::disconnect(MemberId member, Instant now) {
  now_ = now;
  if (is_member(member)) lose(member, "its connection closed");
  return tick(now);
}

Actions Job::tick(Instant now) {
  now_ = now;
  if (phase_ == Phase::gathering) tick_gathering();
  if (phase_ == Phase::checking) tick_checking();
  if (phase_ == Phase::failing && now_ >= deadline_ && !busy_.empty() && cause_) {
    stop(SIGTERM, false,
         cause_->kind == FailureKind::lost_node ? text("lost {}", cause_->host)
                                                : text("rank {} on {} failed", cause_->rank, cause_->host));
  }
  if (phase_ == Phase::stopping && now_ >= deadline_) {
    lost_member_ = lost_member_ || !busy_.empty();
    busy_.clear();
  }
  const bool in_attempt = phase_ == Phase::running || phase_ == Phase::failing || phase_ == Phase::stopping;
  if (in_attempt && busy_.empty()) conclude_attempt();
  return std::exchange(actions_, {});
}

Instant Job::next_tick() const {
  if (phase_ == Phase::gathering) return std::min({deadline_, last_call_, next_announcement_});
  return round_ ? round_->next_tick() : deadline_;
}

void Job::on(MemberId from, message::Join join) {
  auto objection = roster_.objection(join);
  if (!objection && phase_ != Phase::gathering) objection = "the job at this endpoint has already started";
  if (objection) {
    send(from, message::Refused{*objection});
    return;
  }
  roster_.add(from, std::move(join));
  attendance_changed();
}

void Job::attendance_changed() {
  if (roster_.size() < terms_.min_nodes) {
    last_call_ = never;
  } else if (last_call_ == never) {
    last_call_ = now_ + from_seconds(terms_.last_call_seconds);
  }
  // Announcements go to everyone, so they get rarer as the job grows.
  next_announcement_ = std::min(next_announcement_, now_ + 1s + roster_.size() * 5ms);
}

void Job::tick_gathering() {
  const bool enough = roster_.size() >= terms_.min_nodes;
  if (roster_.size() == terms_.max_nodes || (enough && now_ >= std::min(last_call_, deadline_))) {
    actions_.emplace_back(action::CloseDoors{});
    form();
  } else if (now_ >= deadline_) {
    end({exit_status::job_broken,
         text("the job did not form within {:g} s. {}", terms_.join_seconds, roster_.attendance())});
  } else if (now_ >= next_announcement_) {
    send_all(message::Waiting{roster_.attendance()});
    next_announcement_ = now_ + attendance_reminder;
  }
}

void Job::form() {
  phase_ = Phase::checking;
  order_ = roster_.rank_order();
  rank_of_.clear();
  message::Lead lead;
  for (auto& place : roster_.assign(order_)) {
    const auto id = order_[place.node_rank];
    const auto& join = roster_.members().at(id);
    rank_of_[id] = place.node_rank;
    lead.nodes.push_back({join.host, join.role, join.workers, join.hosts_server, join.node_rank, join.payload});
    send(id, std::move(place));
  }
  send(order_.front(), std::move(lead));
  await_leader();
}

void Job::await_leader() {
  round_.reset();
  deadline_ = now_ + from_seconds(roster_.members().at(order_.front()).decision_seconds);
}

void Job::tick_checking() {
  if (round_) continue_round(round_->tick(now_));
  const auto silent = round_ ? round_->silent_node(now_) : now_ >= deadline_ ? std::optional(0) : std::nullopt;
  if (silent) lose(order_[*silent], "it stopped answering during the checks");
}

void Job::on(MemberId from, message::OpenRound request) {
  if (phase_ != Phase::checking || !is_leader(from) || round_) return;
  if (!Round::is_valid(request, roster_.size())) {
    lose(from, "it asked for an impossible round");
    return;
  }
  continue_round(round_.emplace(++rounds_, std::move(request), now_).take_tasks());
}

void Job::on(MemberId from, message::Offer offer) {
  if (!round_ || round_->number() != offer.round) return;
  continue_round(round_->offer(rank_of_.at(from), std::move(offer.payload)));
}

void Job::on(MemberId from, message::Result result) {
  if (!round_ || round_->number() != result.round) return;
  continue_round(round_->finish(rank_of_.at(from), std::move(result), now_));
}

void Job::continue_round(Round::Mail mail) {
  for (auto& [rank, outgoing] : mail) send(order_[rank], std::move(outgoing));
  if (!round_ || !round_->complete()) return;
  send(order_.front(), round_->take_results());
  await_leader();
}

void Job::on(MemberId from, const message::Verdict& verdict) {
  if (phase_ != Phase::checking || !is_leader(from) || round_) return;
  send_all(message::Checked{verdict.payload});
  if (verdict.status != exit_status::success || !verdict.run) {
    end({verdict.status, verdict.reason});
  } else if (!verdict.exclude.empty()) {
    leave_out(verdict.exclude);
  } else {
    store_ = verdict.store;
    if (store_ == message::StorePlace::on_this_port) actions_.emplace_back(action::ReleasePort{});
    start_attempt();
  }
}

void Job::leave_out(const std::vector<int>& ranks) {
  for (const int rank : ranks) {
    if (rank < 0 || rank >= std::ssize(order_) || !is_member(order_[rank])) continue;
    send(order_[rank],
         message::End{
             exit_status::check_failed, "this node failed a check and is left out of the job", {}, false, true});
    roster_.remove(order_[rank]);
  }
  if (roster_.size() >= terms_.min_nodes) {
    form();
  } else {
    end({exit_status::check_failed, "too few nodes passed the checks"});
  }
}

void Job::start_attempt() {
  phase_ = Phase::running;
  deadline_ = never;
  busy_ = {order_.begin(), order_.end()};
  if (store_ == message::StorePlace::served) actions_.emplace_back(action::ResetStore{});
  send_all(message::Start{attempt_, std::exchange(cause_, std::nullopt)});
}

void Job::on(MemberId from, message::WorkerFailed report) {
  if (report.attempt == attempt_ && busy_.contains(from) && !interruption_) record(std::move(report.failure));
}

void Job::record(Failure failure) {
  if (phase_ == Phase::running) phase_ = Phase::failing;
  if (phase_ == Phase::failing) deadline_ = std::min(deadline_, now_ + listening_time(failure.kind));
  if (!cause_ || failure.kind < cause_->kind) cause_ = std::move(failure);
}

void Job::on(MemberId from, message::WorkersGone report) {
  if (report.attempt == attempt_) busy_.erase(from);
}

void Job::on(MemberId from, message::Signalled report) {
  if (phase_ == Phase::gathering || phase_ == Phase::ended || report.signal < 1 || report.signal >= NSIG) return;
  const auto reason = text("{} received {}", roster_.members().at(from).host, signal_name(report.signal));
  if (!interruption_) interruption_ = {exit_status::from_signal(report.signal), "stopped: " + reason};
  if (phase_ == Phase::checking) {
    end(*interruption_);
    return;
  }
  // A scheduler may signal the workers and the launcher together, and a worker's exit can get here first.
  if (cause_ && cause_->signal == report.signal) cause_.reset();
  if (phase_ != Phase::stopping || (report.kill && !killing_)) stop(report.signal, report.kill, reason);
}

void Job::stop(int signal, bool kill, const std::string& reason) {
  double grace = 0;
  for (const auto& [id, join] : roster_.members()) grace = std::max(grace, kill ? 0 : join.grace_seconds);
  phase_ = Phase::stopping;
  killing_ = kill;
  deadline_ = now_ + from_seconds(grace) + teardown_margin;
  send_all(message::Stop{attempt_, signal, kill, to_seconds(deadline_ - now_), reason});
}

void Job::conclude_attempt() {
  if (!cause_) {
    end(interruption_.value_or(message::End{}));
  } else if (attempt_ < terms_.max_restarts && !interruption_ && !lost_member_) {
    ++attempt_;
    start_attempt();
  } else {
    end({cause_->status, "", cause_});
  }
}

void Job::lose(MemberId member, const std::string& how) {
  Failure loss{.kind = FailureKind::lost_node,
               .host = roster_.members().at(member).host,
               .status = exit_status::job_broken,
               .detail = how};
  // Told too, in case it is only slow.
  if (phase_ == Phase::checking) end({loss.status, "", loss});
  roster_.remove(member);
  if (phase_ == Phase::gathering) {
    attendance_changed();
    return;
  }
  lost_member_ = true;
  // A node whose workers have finished takes nothing with it, and one lost during a stop did not cause that stop,
  // unless all that we know is that others lost contact.
  const bool unexplained = phase_ != Phase::stopping || (cause_ && cause_->kind == FailureKind::communication);
  if (busy_.erase(member) > 0 && unexplained) record(std::move(loss));
}

void Job::end(const message::End& ending) {
  phase_ = Phase::ended;
  deadline_ = never;
  round_.reset();
  busy_.clear();
  std::set<std::string> consoles;
  for (const auto id : roster_.rank_order()) {
    const auto& console = roster_.members().at(id).console;
    auto theirs = ending;
    theirs.told_by_another = !console.empty() && !consoles.insert(console).second;
    send(id, std::move(theirs));
  }
}

void Job::send(MemberId to, message::ToAgent outgoing) { actions_.emplace_back(action::Send{to, std::move(outgoing)}); }

void Job::send_all(const message::ToAgent& outgoing) {
  for (const auto& [id, join] : roster_.members()) send(id, outgoing);
}

}  // namespace gpulaunch
