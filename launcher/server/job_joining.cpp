// How nodes come into a Job and leave it, and how a restarted server learns a job back from them.
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/server/job.hpp"

namespace gpulaunch {
namespace {

// For the other nodes with the same mistake to come and be told.
constexpr auto doom_delay = 2s;

}  // namespace

std::optional<std::string> Job::objection(const message::Join& join) const {
  if (auto found = members_.objection(join)) return found;
  if (const auto& rejoin = join.rejoin) {
    const bool is_another =
        rejoin->history.instance != history_.instance &&
        (has_started_ || claims_end_ || !timing_.has_lease() || rejoin->host_command != terms_.host_command);
    return is_another ? std::optional<std::string>("this node's job has ended, and another has its name")
                      : std::nullopt;
  }
  if (has_formed_ && !terms_.can_regroup()) return "the job at this endpoint has already started";
  if (members_.is_stranger(join)) return stranger_refusal;
  if (members_.size() >= 2 * max_nodes_in_job) return "the job has too many spares";
  return std::nullopt;
}

void Job::on(MemberId from, message::Join join) {
  const bool was_in_it = is_member(from) || (ended() && join.rejoin);
  if (const auto reason = was_in_it ? std::nullopt : objection(join)) {
    const bool dooms = !has_formed_ && !join.rank_doubt.empty() && reason->starts_with(duplicate_rank_refusal);
    const auto explained = dooms ? text("{}. On {}, {}", *reason, join.host, join.rank_doubt) : *reason;
    outbox_.send(from, message::Refused{explained});
    if (!dooms) return;
    doom_ = {exit_status::job_broken, "the job cannot form: " + explained};
    doom_at_ = now_ + doom_delay;
  } else if (ending_) {
    outbox_.send(from, *ending_);
  } else if (is_member(from)) {
    resume(from, std::move(join));
  } else {
    admit(from, std::move(join));
  }
}

void Job::admit(MemberId from, message::Join join) {
  const auto rejoin = join.rejoin;
  if (rejoin) adopt(*rejoin);
  const bool claims = rejoin && rejoin->place;
  if (claims && !claim_rank(from, *rejoin)) {
    outbox_.send(from, message::Evicted{});
    return;
  }
  const auto sent_at = join.sent_at;
  const bool keeps_rank = rejoin && claims_end_ && !has_started_;
  members_.add(from, std::move(join), keeps_rank ? rejoin->last_rank : std::nullopt, now_);
  welcome(from, sent_at);
  if (claims && attempt_->stop_order()) {
    outbox_.send(from, *attempt_->stop_order());
  } else if (claims && rejoin->was_stopped) {
    attempt_->stop_as_planned("the server restarted while the workers were being stopped", now_);
  }
  members_changed();
}

void Job::welcome(MemberId member, std::int64_t sent_at) {
  outbox_.send(member, message::Admitted{sent_at, terms_.lease_seconds, terms_.hang_seconds,
                                         terms_.can_regroup() && !terms_.all_were_started, terms_.max_restarts,
                                         terms_.host_command});
  if (!is_gathering() && !members_.has_rank(member)) outbox_.send(member, message::Spare{history_});
}

// A member has a new connection, and may have missed anything.
void Job::resume(MemberId from, message::Join join) {
  const auto rejoin = join.rejoin.value_or(message::Rejoin());
  const bool is_in_attempt = attempt_ && members_.has_rank(from);
  const bool has_started = is_in_attempt && rejoin.history.attempt == attempt_->number();
  if (has_started && !rejoin.place) {
    lose(from, "it lost contact for longer than its lease, and killed its workers", true);
    admit(from, std::move(join));
    return;
  }
  welcome(from, join.sent_at);
  if (checking_ && members_.has_rank(from)) regroup("");
  if (!is_in_attempt) return;
  if (!has_started) {
    outbox_.send(from, members_.place_of(from));
    outbox_.send(from, message::Checked{verdict_.payload});
    outbox_.send(from, message::Start{{history_.instance, attempt_->number(), history_.restarts}, spent_});
  }
  if (attempt_->stop_order()) outbox_.send(from, *attempt_->stop_order());
}

void Job::adopt(const message::Rejoin& rejoin) {
  const auto& history = rejoin.history;
  const bool is_learning = history.instance != history_.instance || (claims_end_ && !has_started_);
  if (is_learning && rejoin.spent.running > spent_.running) spent_ = rejoin.spent;
  history_.attempt = std::max(history_.attempt, history.attempt);
  history_.restarts = std::max(history_.restarts, history.restarts);
  if (history.instance == history_.instance) return;
  // The job began under an earlier server, whose leases may still be running.
  history_.instance = history.instance;
  claims_end_ = fence_ = created_ + timing_.certainty();
  has_formed_ = true;
  regroup("");
}

bool Job::claim_rank(MemberId from, const message::Rejoin& rejoin) {
  const auto place = rejoin.place.value_or(message::Assigned());
  const int number = rejoin.history.attempt;
  const bool is_possible = place.node_rank >= 0 && place.node_rank < place.nodes && place.nodes <= terms_.max_nodes &&
                           place.node_rank != place.host_rank;
  if (!claims_end_ || now_ >= *claims_end_ || !rejoin.lease_holds || !is_possible || number != history_.attempt)
    return false;
  if (!attempt_ || attempt_->number() < number) {
    // That attempt was concluded here, or a later one is being prepared.
    if (checking_ || has_started_ || number <= concluded_) return false;
    if (attempt_) regroup("");
    members_.await_claims(place.nodes);
    attempt_.emplace(terms_, members_, outbox_, number, place.nodes, now_);
    if (place.host_rank) attempt_->lose_host(place.server_host, now_);
  }
  if (!attempt_->claim(from, place)) return false;
  // While it is awaited under a lease, no server can have started a later attempt.
  if (rejoin.is_awaited && fence_ == claims_end_) fence_ = now_;
  return true;
}

// This server is about to die with its node. Were the workers stopped now, its successor could not tell whether a new
// attempt had followed, and would have to wait out the lease.
bool Job::leaves_a_successor(MemberId member) const {
  return is_member(member) && members_.join_of(member).hosts_server && timing_.has_lease() &&
         !terms_.all_were_started && attempt_ && attempt_->is_running() && may_restart_after(FailureKind::lost_node);
}

// It stays a member until its connection closes, since its workers may still be running.
void Job::on(MemberId from, const message::Quit& quit) {
  members_.mark_quitting(from, quit.reason);
  if (attempt_) attempt_->node_failed(from, loss_of(from, "it left"), now_);
}

Failure Job::loss_of(MemberId member, const std::string& how) const {
  const auto& its_own = members_.reason_to_quit(member);
  return {.kind = FailureKind::lost_node,
          .host = members_.join_of(member).host,
          .status = exit_status::job_broken,
          .detail = its_own.empty() ? how : its_own};
}

void Job::lose(MemberId member, const std::string& how, bool workers_are_gone) {
  const auto loss = loss_of(member, how);
  const bool spoils_checks = checking_ && members_.has_rank(member);
  const bool can_go_on = terms_.can_regroup() && (!terms_.all_were_started || members_.size() > terms_.min_nodes);
  // Told too, in case it is only slow.
  if (spoils_checks && !can_go_on) end({loss.status, "", loss});
  if (!workers_are_gone) fence_ = std::max(fence_, members_.last_heard(member) + timing_.certainty());
  if (attempt_) attempt_->node_failed(member, loss, now_);
  forget(member);
  if (ended()) return;
  outbox_.send(member, message::Evicted{});
  if (spoils_checks) regroup(text("lost {} during the checks: {}", loss.host, loss.detail));
  members_changed();
}

void Job::forget(MemberId member) {
  members_.remove(member);
  if (has(checked_order_, member)) checked_order_.clear();
  if (attempt_) attempt_->workers_gone(member);
}

}  // namespace gpulaunch
