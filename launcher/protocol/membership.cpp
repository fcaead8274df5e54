#include "launcher/protocol/membership.hpp"

#include <csignal>
#include <utility>

#include "launcher/base/signals.hpp"
#include "launcher/base/status.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {
namespace {

// How long the server gets to answer a signal or a failure before this node acts alone.
constexpr auto server_timeout = 10s;
// That many take half of the server's core. In a larger job, a node leaves out every second one.
constexpr int most_heartbeats_at_once = 8192;

}  // namespace

Membership::Membership(std::string host, double join_seconds, Instant now)
    : host_(std::move(host)),
      join_seconds_(join_seconds),
      clock_(now),
      real_now_(now),
      now_(now),
      heard_(now),
      last_sent_(now),
      dialled_(now),
      next_ping_(now),
      // A second later than a server with the same timeout, which can say more.
      join_deadline_(now + from_seconds(join_seconds) + 1s),
      spent_at_(now) {}

void Membership::advance(Instant now) {
  real_now_ = now;
  now_ = clock_.read(now, timing_.heartbeat);
}

NodeActions Membership::connect(message::Join join, bool standalone, Instant now) {
  advance(now);
  standalone_ = standalone;
  hosts_server_ = join.hosts_server;
  if (hosts_server_) join_deadline_ = never;
  join_ = std::move(join);
  has_joined_ = false;
  dialled_ = now_;
  return take_actions();
}

NodeActions Membership::disconnect(Loss how, Instant now) {
  advance(now);
  join_.reset();
  // A server inside a node never closes on a member.
  const bool host_is_gone = history_ && !standalone_ && how != Loss::broken;
  if ((history_ && !timing_.has_lease()) || (host_is_gone && !host_may_return())) {
    lose_server("its connection closed", true);
    return take_actions();
  }
  if (host_is_gone) await_host();
  if (how != Loss::nobody_listens) redial();
  return take_actions();
}

bool Membership::host_may_return() const {
  const bool has_restarts =
      !terms_.max_restarts || history_.value_or(message::History()).restarts < terms_.max_restarts;
  return terms_.may_rejoin && has_restarts && !hosts_server_ && !interruption_;
}

// A scheduler may start it again, and its new server then learns the job from the rest of us.
void Membership::await_host() {
  if (finished_ || return_deadline_ != never) return;
  return_deadline_ = now_ + timing_.lease;
  named_silence_ = true;
  const auto loss = loss_of_host("its connection closed");
  actions_.emplace_back(node_action::Say{{text("lost {}: {}. It has {:g} s to come back (--node-timeout)", loss.host,
                                               loss.detail, to_seconds(timing_.lease))}});
  if (!attempt_ || !(working_ || std::exchange(start_is_due_, false))) return;
  // Its workers and their store went with it. With a failure on record, no server takes our workers' end for success.
  if (!attempt_->failure || attempt_->failure->kind == FailureKind::communication) attempt_->failure = loss;
  stop_workers({SIGTERM});
}

NodeActions Membership::receive(const message::ToAgent& incoming, Instant now) {
  advance(now);
  heard_ = now_;
  if (std::exchange(named_silence_, false))
    actions_.emplace_back(node_action::Say{{"the rendezvous server is back", false}});
  if (!finished_) std::visit([this](const auto& content) { on(content); }, incoming);
  return take_actions();
}

NodeActions Membership::worker_failed(Failure failure, Instant now) {
  advance(now);
  if (attempt_) {
    send(message::WorkerFailed{attempt_->number, failure});
    // Under a lease the server may be restarting, and the lease says how long to wait.
    if (!attempt_->was_stopped && !timing_.has_lease())
      answer_deadline_ = std::min(answer_deadline_, now_ + server_timeout);
    if (!attempt_->was_stopped && !interruption_ && (!attempt_->failure || failure.kind < attempt_->failure->kind))
      attempt_->failure = std::move(failure);
  }
  return take_actions();
}

NodeActions Membership::workers_gone(std::vector<StopEnd> ends, Instant now) {
  advance(now);
  working_ = false;
  actions_.emplace_back(node_action::TellKeeper{never});
  if (attempt_) attempt_->ends = std::move(ends);
  confirm_workers_gone();
  return take_actions();
}

void Membership::confirm_workers_gone() {
  if (!attempt_ || !join_ || !has_joined_) return;
  attempt_->is_awaited = false;
  send(message::WorkersGone{attempt_->number, attempt_->ends});
}

NodeActions Membership::signal(const message::Signalled& cause, Instant now) {
  advance(now);
  const bool first = !interruption_;
  if (first) interruption_ = ending_after(cause, host_);
  if ((first || cause.kill) && history_) send(*(signalled_ = cause));
  stop_workers({cause.signal, cause.kill, cause.planned});
  if (interruption_ && (!history_ || (!join_ && !working_))) finish(*interruption_, false);
  if (first && !(attempt_ && attempt_->was_stopped)) answer_deadline_ = now_ + server_timeout;
  return take_actions();
}

NodeActions Membership::quit(message::End ending, Instant now) {
  advance(now);
  if (finished_) return {};
  send(message::Quit{ending.reason});
  // Its workers' end is not reported, so the job cannot take this for success.
  attempt_.reset();
  finish(std::move(ending), false, true);
  return take_actions();
}

NodeActions Membership::tick(Instant now) {
  advance(now);
  return take_actions();
}

Instant Membership::next_tick() const { return std::min(clock_.real(next_ping_), lease_.next_look()); }

NodeActions Membership::take_actions() {
  keep_lease();
  if (now_ >= answer_deadline_) lose_server("it stopped answering");
  if (now_ >= return_deadline_)
    lose_server(text("it did not come back within {:g} s", to_seconds(timing_.lease)), true);
  if (now_ >= join_deadline_ && cut_off_) lose_server(text("it did not answer again within {:g} s", join_seconds_));
  if (now_ >= join_deadline_ && join_)
    finish({exit_status::job_broken, text("the job did not form within {:g} s. {}", join_seconds_, who_is_here_)},
           false);
  // Only when its workers are gone may a node come without a rank.
  if (join_ && !has_joined_ && !finished_ && (attempt_ || !working_)) offer_to_join();
  if (attempt_ && start_is_due_ && lease_.holds(real_now_) && !finished_) {
    start_is_due_ = false;
    working_ = !interruption_ && !attempt_->was_stopped;
    if (working_) {
      actions_.emplace_back(node_action::TellKeeper{lease_.until()});
      actions_.emplace_back(node_action::StartWorkers{attempt_->place, attempt_->number});
    } else {
      confirm_workers_gone();
    }
  }
  if (now_ >= next_ping_) send_heartbeat();
  return std::exchange(actions_, {});
}

void Membership::keep_lease() {
  const auto step = lease_.look(real_now_);
  if (working_ && (step == Lease::Step::freeze || step == Lease::Step::thaw))
    actions_.emplace_back(node_action::FreezeWorkers{step == Lease::Step::freeze});
  if (const auto order = std::exchange(deferred_stop_, {})) stop_workers(*order);
  if (step != Lease::Step::kill) return;
  if (history_) drop_out(text("it did not answer for {:g} s", to_seconds(timing_.lease)));
  redial();
}

void Membership::send_heartbeat() {
  next_ping_ = now_ + timing_.heartbeat;
  // While a large job forms and is checked, heartbeats would be most of the server's work.
  const bool is_due =
      working_ || timing_.has_lease() || (history_ && now_ - std::min(heard_, last_sent_) >= 2 * timing_.heartbeat);
  const bool rests =
      working_ && place_ && place_->nodes > most_heartbeats_at_once && now_ - last_sent_ < timing_.heartbeat * 3 / 2;
  if (is_due && !rests)
    send(message::Ping{real_now_.time_since_epoch().count(), working_ ? progress_ : message::Progress()});
  if (!history_ || finished_ || silence() < timing_.silence) return;
  if (!std::exchange(named_silence_, true)) {
    actions_.emplace_back(node_action::Say{
        {text("the rendezvous server on {} has been silent for {:g} s{}", server_host_, to_seconds(timing_.silence),
              timing_.has_lease() ? text("; after {:g} s this node stops", to_seconds(timing_.lease)) : "")}});
  }
  // TCP backs off, and could outlast the lease when the outage does not. During the checks, a new connection would void
  // them.
  if (join_ && timing_.has_lease() && (attempt_ || cut_off_) && now_ - dialled_ >= timing_.silence) redial();
}

void Membership::offer_to_join() {
  auto join = join_.value_or(message::Join());
  join.sent_at = real_now_.time_since_epoch().count();
  if (history_) {
    join.rejoin = {*history_,
                   last_rank_,
                   attempt_ ? std::optional(attempt_->place) : std::nullopt,
                   attempt_ && attempt_->is_awaited,
                   attempt_ && attempt_->was_stopped,
                   lease_.holds(real_now_),
                   time_spent(),
                   terms_.host_command};
  }
  has_joined_ = true;
  send(std::move(join));
  // Whatever the last connection may have lost.
  if (attempt_ && attempt_->failure) send(message::WorkerFailed{attempt_->number, *attempt_->failure});
  if (signalled_) send(*signalled_);
  if (!working_ && !start_is_due_) confirm_workers_gone();
}

// As the server last said, and since then.
TimeSpent Membership::time_spent() const {
  auto spent = spent_;
  (attempt_ ? spent.running : spent.restarting) += to_seconds(std::max(heard_, spent_at_) - spent_at_);
  spent.waiting += to_seconds(silence());
  return spent;
}

void Membership::renew(std::int64_t sent_at) {
  if (!timing_.has_lease() || !has_joined_) return;
  lease_.renew(std::min(Instant(Duration(sent_at)), real_now_) + timing_.lease);
  if (working_) actions_.emplace_back(node_action::TellKeeper{lease_.until()});
}

void Membership::on(const message::Refused& refusal) {
  stop_workers({SIGKILL, true});
  finish({exit_status::job_broken, "the job refused this node: " + refusal.reason}, true);
}

void Membership::on(const message::Admitted& admitted) {
  terms_ = admitted;
  timing_ = Timing(admitted.lease_seconds);
  next_ping_ = std::min(next_ping_, now_ + timing_.heartbeat);
  cut_off_ = false;
  return_deadline_ = never;
  if (history_) join_deadline_ = never;
  renew(admitted.sent_at);
}

void Membership::on(const message::Evicted& /*eviction*/) {
  has_joined_ = false;
  lease_.renew(never);
  if (attempt_ || (place_ && !terms_.may_rejoin)) drop_out("");
}

// `why` is empty when the server said so.
void Membership::drop_out(const std::string& why) {
  stop_workers({SIGKILL, true});
  if (!terms_.may_rejoin || interruption_) {
    if (why.empty())
      finish(
          interruption_.value_or(message::End{
              exit_status::job_broken, "the job gave this node up, since it was silent for too long", {}, false, true}),
          false);
    lose_server(why);
    return;
  }
  if (working_)
    actions_.emplace_back(node_action::Say{
        {"this node was out of touch for longer than its lease, so its workers are killed. It will try to "
         "join again"}});
  attempt_.reset();
  place_.reset();
  start_is_due_ = false;
  cut_off_ = true;
  join_deadline_ = std::min(join_deadline_, now_ + from_seconds(join_seconds_));
}

void Membership::leave_attempt(const message::History& history) {
  const int attempt = history_ && history_->instance == history.instance ? std::max(history_->attempt, history.attempt)
                                                                         : history.attempt;
  history_ = {history.instance, attempt, history.restarts};
  attempt_.reset();
  place_.reset();
  start_is_due_ = false;
  join_deadline_ = never;
  if (!interruption_) answer_deadline_ = never;
}

void Membership::on(const message::Spare& spare) { leave_attempt(spare.history); }

void Membership::on(const message::Regroup& regroup) {
  leave_attempt(regroup.history);
  spent_ = regroup.spent;
  spent_at_ = now_;
}

void Membership::on(const message::Assigned& place) {
  // Sent again with its Start, by a server that took both for lost.
  if (attempt_ && place.history.instance == attempt_->place.history.instance &&
      place.history.attempt < attempt_->number)
    return;
  leave_attempt(place.history);
  place_ = place;
  last_rank_ = place.node_rank;
  server_host_ = place.server_host;
}

void Membership::on(const message::Start& start) {
  if (!place_ || working_ || (attempt_ && attempt_->number == start.history.attempt)) return;
  history_ = start.history;
  attempt_ = {*place_, start.history.attempt};
  start_is_due_ = true;
  progress_ = {};
  spent_ = start.spent;
  spent_at_ = now_;
}

void Membership::on(const message::Stop& stop) {
  if (!attempt_ || stop.attempt != attempt_->number) return;
  attempt_->was_stopped = true;
  if (stop.planned && !interruption_) interruption_ = message::ending_after({stop.signal, false, stop.planned}, host_);
  answer_deadline_ = timing_.has_lease() && !interruption_ ? never : now_ + from_seconds(stop.seconds) + server_timeout;
  stop_workers({stop.signal, stop.kill, stop.planned});
}

// Workers that are frozen for want of a lease must not be woken to stop.
void Membership::stop_workers(const node_action::StopWorkers& order) {
  if (working_ && (order.kill || lease_.holds(real_now_))) {
    actions_.emplace_back(order);
  } else if (working_ && !deferred_stop_) {
    deferred_stop_ = order;
  }
}

void Membership::redial() {
  join_.reset();
  if (!finished_) actions_.emplace_back(node_action::Redial{});
}

Failure Membership::loss_of_host(const std::string& how) const {
  return {.kind = FailureKind::lost_node,
          .host = server_host_.empty() ? "of the server" : server_host_,
          .status = exit_status::job_broken,
          .detail = how + ", and it hosted the rendezvous"};
}

// A server that is only silent may go on without this node.
void Membership::lose_server(const std::string& how, bool job_is_over) {
  const auto failure = attempt_ ? attempt_->failure : std::nullopt;
  const bool is_own = failure && failure->kind != FailureKind::communication && failure->kind != FailureKind::lost_node;
  const auto cause = is_own ? *failure : loss_of_host(how);
  auto ending = interruption_.value_or(message::End{cause.status, "", cause});
  // The first node that did not host it.
  ending.speaks_for_job =
      job_is_over && place_ && place_->host_rank && place_->node_rank == (place_->host_rank == 0 ? 1 : 0);
  finish(std::move(ending), false);
}

void Membership::finish(message::End ending, bool from_server, bool job_may_go_on) {
  if (std::exchange(finished_, true)) return;
  answer_deadline_ = join_deadline_ = return_deadline_ = never;
  if (!lease_.holds(real_now_)) stop_workers({SIGKILL, true});
  // The job ends with a server that is inside a node, so nothing can follow these workers, and they may take their
  // time.
  if (!standalone_ && !job_may_go_on && lease_.holds(real_now_) && lease_.until() != never && !named_silence_) {
    lease_.renew(never);
    actions_.emplace_back(node_action::TellKeeper{never});
  }
  actions_.emplace_back(node_action::Finish{std::move(ending), from_server});
}

void Membership::send(message::ToServer outgoing) {
  if (!join_ || !has_joined_) return;
  note_sent();
  actions_.emplace_back(node_action::Send{std::move(outgoing)});
}

}  // namespace gpulaunch
