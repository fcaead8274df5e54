// The part of a Job that says who is in it: joining, coming back, falling silent, and a restarted server's recovery.

#include <csignal>

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/rendezvous/job.hpp"

namespace gpulaunch {

std::optional<std::string> Job::objection(const message::Join& join) const {
  std::set<MemberId> silent;
  for (const auto id : roster_.askers_of(join.node_rank)) {
    if (timing_.has_lease() && presence_.at(id).named_as_silent) silent.insert(id);
  }
  if (auto found = roster_.objection(join, silent)) return found;
  if (const auto& standing = join.standing) {
    const bool is_another =
        standing->history.instance != history_.instance && (has_started_ || claims_end_ || !timing_.has_lease());
    return is_another ? std::optional<std::string>("this node's job has ended, and another has its name")
                      : std::nullopt;
  }
  if (has_formed_ && !terms_.can_regroup()) return "the job at this endpoint has already started";
  if (roster_.size() >= 2 * max_nodes_in_job) return "the job has too many spares";
  return std::nullopt;
}

void Job::on(MemberId from, message::Join join) {
  if (ended()) {
    send(from, ending_);
  } else if (is_member(from)) {
    resume(from, std::move(join));
  } else if (const auto reason = objection(join)) {
    send(from, message::Refused{*reason});
  } else {
    admit(from, std::move(join));
  }
}

void Job::admit(MemberId from, message::Join join) {
  const auto standing = join.standing;
  if (standing) adopt(standing->history);
  const bool claims = standing && standing->seat;
  if (claims && !claim_seat(from, *standing)) {
    send(from, message::Dismissed{});
    return;
  }
  const auto sent_at = join.sent_at;
  const bool keeps_rank = standing && claims_end_ && !has_started_;
  roster_.add(from, std::move(join), keeps_rank ? standing->last_rank : std::nullopt);
  presence_[from] = {now_};
  welcome(from, sent_at);
  if (attempt_ && claims && attempt_->stop) send(from, *attempt_->stop);
  if (attempt_ && claims && standing->was_stopped && !attempt_->stop) {
    attempt_->plan = "the server restarted while the workers were being stopped";
    stop(*attempt_, SIGTERM, false, attempt_->plan);
  }
  attendance_changed();
}

void Job::welcome(MemberId member, std::int64_t sent_at) {
  send(member, message::Admitted{sent_at, terms_.lease_seconds, terms_.hang_seconds,
                                 terms_.can_regroup() && !terms_.all_were_started});
  if (phase_ != Phase::gathering && !seats_.contains(member)) send(member, message::Spare{history_});
}

// A member has a new connection, and may have missed anything.
void Job::resume(MemberId from, message::Join join) {
  const auto standing = join.standing.value_or(message::Standing());
  const bool is_in_attempt = attempt_ && seats_.contains(from);
  const bool has_started = is_in_attempt && standing.history.attempt == attempt_->number;
  if (has_started && !standing.seat) {
    lose(from, "it lost contact for longer than its lease, and killed its workers", true);
    if (!ended()) admit(from, std::move(join));
    return;
  }
  welcome(from, join.sent_at);
  if (phase_ == Phase::checking && seats_.contains(from)) regroup("");
  if (!attempt_ || !is_in_attempt) return;
  if (!has_started) {
    send(from, seats_.at(from));
    send(from, message::Checked{verdict_.payload});
    send(from, message::Start{{history_.instance, attempt_->number, history_.restarts}});
  }
  if (attempt_->stop) send(from, *attempt_->stop);
}

void Job::adopt(const message::History& history) {
  history_.attempt = std::max(history_.attempt, history.attempt);
  history_.restarts = std::max(history_.restarts, history.restarts);
  if (history.instance == history_.instance) return;
  // The job began under an earlier server, whose leases may still be running.
  history_.instance = history.instance;
  claims_end_ = fence_ = born_ + timing_.certainty();
  has_formed_ = true;
  regroup("");
}

bool Job::claim_seat(MemberId from, const message::Standing& standing) {
  const auto seat = standing.seat.value_or(message::Assigned());
  const int number = standing.history.attempt;
  const bool is_possible = seat.node_rank >= 0 && seat.node_rank < seat.nodes && seat.nodes <= terms_.max_nodes;
  if (!claims_end_ || now_ >= *claims_end_ || !standing.lease_holds || !is_possible || number != history_.attempt)
    return false;
  if (!attempt_ || attempt_->number < number) {
    // That attempt was concluded here, or a later one is being prepared.
    if (phase_ != Phase::gathering && !attempt_) return false;
    if (has_started_ || number <= concluded_) return false;
    if (attempt_) regroup("");
    phase_ = Phase::running;
    deadline_ = last_call_ = next_announcement_ = never;
    seats_.clear();
    order_.assign(seat.nodes, 0);
    attempt_.emplace(number, now_).unclaimed = seat.nodes;
  }
  if (seat.nodes != std::ssize(order_) || order_[seat.node_rank] != 0 || attempt_->unclaimed == 0) return false;
  order_[seat.node_rank] = from;
  seats_[from] = seat;
  attempt_->busy.insert(from);
  --attempt_->unclaimed;
  // While it works under a lease, no server can have started a later attempt.
  if (standing.working && fence_ == claims_end_) fence_ = now_;
  return true;
}

void Job::on(MemberId from, message::Ping ping) {
  send(from, message::Pong{ping.sent_at});
  if (attempt_) attempt_->vigil.hear(from, std::move(ping.vitals), now_);
}

void Job::on(MemberId from, message::Fit /*fit*/) { presence_.at(from).fit = true; }

void Job::sweep() {
  Strings fell_silent;
  Strings are_back;
  std::vector<MemberId> lost;
  for (auto& [id, presence] : presence_) {
    const bool is_seated = seats_.contains(id);
    const bool is_silent = (is_seated || timing_.has_lease()) && now_ - presence.heard >= timing_.silence;
    if (std::exchange(presence.named_as_silent, is_silent) != is_silent && is_seated)
      (is_silent ? fell_silent : are_back).push_back(roster_.members().at(id).host);
    // One without a seat has no workers, and can simply join again.
    if (timing_.has_lease() && (is_seated ? now_ - presence.heard >= timing_.certainty() : is_silent))
      lost.push_back(id);
  }
  if (!fell_silent.empty()) {
    send_all(
        message::Notice{text("{} has been silent for {:g} s{}", abbreviate(fell_silent), to_seconds(timing_.silence),
                             timing_.has_lease() ? text(", and is given up after {:g} s", terms_.lease_seconds)
                                                 : ". To have such a node given up, use --node-timeout")});
  }
  if (!are_back.empty()) send_all(message::Notice{text("{} is back", abbreviate(are_back)), false});
  for (const auto id : lost) lose(id, text("it was silent for {:g} s", terms_.lease_seconds), true);
}

void Job::lose(MemberId member, const std::string& how, bool workers_are_gone) {
  Failure loss{.kind = FailureKind::lost_node,
               .host = roster_.members().at(member).host,
               .status = exit_status::job_broken,
               .detail = how};
  const bool spoils_checks = phase_ == Phase::checking && seats_.contains(member);
  const bool can_go_on = terms_.can_regroup() && (!terms_.all_were_started || roster_.size() > terms_.min_nodes);
  // Told too, in case it is only slow.
  if (spoils_checks && !can_go_on) end({loss.status, "", loss});
  if (!workers_are_gone) fence_ = std::max(fence_, presence_.at(member).heard + timing_.certainty());
  const bool was_busy = attempt_ && attempt_->busy.contains(member);
  forget(member);
  if (ended()) return;
  send(member, message::Dismissed{});
  if (spoils_checks) regroup(text("lost {} during the checks: {}", loss.host, how));
  attendance_changed();
  // A node whose workers have finished takes nothing with it, and one lost during a stop did not cause that stop,
  // unless all that we know is that others lost contact.
  if (!attempt_ || !was_busy) return;
  const auto& cause = attempt_->cause;
  if (phase_ != Phase::stopping || (cause && cause->kind == FailureKind::communication))
    record(*attempt_, std::move(loss));
}

void Job::forget(MemberId member) {
  roster_.remove(member);
  presence_.erase(member);
  seats_.erase(member);
  if (has(checked_order_, member)) checked_order_.clear();
  if (!attempt_) return;
  attempt_->busy.erase(member);
  if (attempt_->examined) attempt_->examined->erase(member);
}

message::JobView Job::view() const {
  constexpr std::array phases{"gathering", "checking", "running", "stopping", "stopping", "ended"};
  message::JobView view{terms_.run_id,
                        phases.at(static_cast<std::size_t>(phase_)),
                        history_.attempt,
                        history_.restarts,
                        {},
                        last_failure_,
                        findings_payload_};
  for (const auto id : roster_.in_order()) {
    const auto& join = roster_.members().at(id);
    auto& node = view.nodes.emplace_back(
        message::NodeView{join.host, phase_ == Phase::gathering ? "waiting" : "spare", {}, {}, join.workers});
    if (const auto seat = seats_.find(id); seat != seats_.end() && phase_ != Phase::gathering) {
      node.state = attempt_ && !attempt_->busy.contains(id) ? "finished" : view.phase;
      node.node_rank = seat->second.node_rank;
      node.first_rank = seat->second.first_rank;
    }
    if (presence_.at(id).named_as_silent) node.state = "silent";
  }
  std::ranges::stable_sort(view.nodes, {},
                           [](const message::NodeView& node) { return node.node_rank.value_or(INT32_MAX); });
  return view;
}

}  // namespace gpulaunch
