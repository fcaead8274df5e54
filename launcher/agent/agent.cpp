#include "launcher/agent/agent.hpp"

#include <csignal>

#include "launcher/agent/announcer.hpp"
#include "launcher/agent/attempt.hpp"
#include "launcher/agent/checks.hpp"
#include "launcher/agent/introduction.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/process/keeper.hpp"
#include "launcher/process/tree.hpp"
#include "launcher/rendezvous/membership.hpp"
#include "launcher/rendezvous/wire.hpp"
#include "launcher/watch/job_card.hpp"

namespace gpulaunch {
namespace {

// A node that cannot run waits this long for the others, to tell them why.
constexpr auto doomed_patience = 10s;
constexpr auto parting_time = 5s;
constexpr auto redial_pause = 200ms;
constexpr auto unused_store_hint_delay = 30s;

// Does the I/O for a Membership, and around it: the connection, the workers, signals and the end.
class Agent {
 public:
  Agent(Loop& loop, AgentSetup setup)
      : loop_(loop),
        setup_(std::move(setup)),
        settings_(setup_.settings),
        placement_(setup_.placement),
        reaper_(loop),
        outputs_(loop, setup_.console),
        scratch_(std::in_place, setup_.env, scratch_prefix),
        node_(loop, reaper_, settings_, setup_.builtins, setup_.env, placement_, setup_.local, scratch_->path()),
        link_(loop, placement_, terms_of(settings_, placement_, node_.info().host), settings_.rendezvous,
              std::move(setup_.listener)),
        membership_(host_name(), settings_.rendezvous.join_seconds, Clock::now()),
        checks_(loop, node_, settings_, placement_, link_,
                [this](message::ToServer outgoing) { send(std::move(outgoing)); }),
        announcer_(loop, outputs_, settings_, node_, setup_.env, placement_.one_command),
        preloader_(loop, reaper_, settings_.workers),
        logs_(std::make_shared<LogTree>(settings_.output, setup_.env)),
        keeper_(loop, setup_.keeper.release()),
        changed_(loop),
        tick_(loop),
        watchdog_(loop),
        hint_(loop) {
    log::route_to([this](std::string line) { outputs_[Stream::err].say(std::move(line)); }, settings_.verbosity);
    node_.on_environment([this] { preload(); });
    start(loop, listen_to_keeper());
    start(loop, settings_.mode == Mode::env ? print_environment() : take_part());
    if (setup_.metrics)
      monitor_.emplace(loop, std::move(setup_.metrics), [this] { return announcer_.readout(membership_); });
  }

  // For an exception, which has ended the coroutine that threw it.
  void abort(int status, const std::string& reason) {
    if (finishing_) hurry();
    give_up(status, reason);
  }

 private:
  // Ends the launch on this node's own account.
  void give_up(int status, const std::string& reason) { carry_out(duty::Finish{{status, reason}}); }

  // The connection

  Async<> take_part() {
    const auto deadline = Clock::now() + from_seconds(settings_.rendezvous.join_seconds);
    co_await link_.host_if_ours();
    co_await node_.survey();
    if (const auto problem = node_.problem(); problem && !finishing_) {
      if (!placement_.one_machine) log::error(problem->message);
      watchdog_.set(Clock::now() + doomed_patience,
                    [this, status = problem->status] { give_up(status, "the other nodes were not told"); });
    }
    while (!finishing_) {
      Connection connection;
      if (membership_.history()) {
        connection = co_await link_.reconnect();
      } else {
        connection = co_await link_.connect(deadline);
      }
      if (connection.channel && !finishing_) co_await converse(connection);
      if (connection.nobody_listens) act(membership_.disconnect(Membership::Loss::nobody_listens, Clock::now()));
      co_await pause_for(loop_, redial_pause);
    }
  }

  Async<> converse(Connection connection) {
    const auto channel = channel_ = connection.channel;
    server_address_ = channel->peer_address();
    node_.set_address(channel->local_address());
    join_ = introduce(settings_, placement_, node_, {setup_.local, link_.server() != nullptr, server_address_});
    if (link_.server() != nullptr && settings_.mode == Mode::run && !settings_.workers.exec && scratch_)
      leave_job_card(scratch_->path(), {server_address_, link_.port(), settings_.rendezvous.token, placement_.run_id});
    act(membership_.connect(join_, connection.welcome.standalone, Clock::now()));
    while (true) {
      const auto body = co_await channel->read_frame();
      if (!body || finishing_ || channel != channel_) break;
      hear(*body);
    }
    if (finishing_) co_return;
    checks_.abandon();
    if (channel != channel_) co_return;
    act(membership_.disconnect(channel->was_closed_by_peer() ? Membership::Loss::closed : Membership::Loss::broken,
                               Clock::now()));
  }

  void hear(const std::string& body) {
    message::ToAgent incoming;
    try {
      incoming = wire::read_to_agent(body);
    } catch (const std::exception& error) {
      throw LaunchError(exit_status::job_broken, text("a message from {} arrived damaged: {}", link_.endpoint(),
                                                      json_problem(error).substr(0, 200)));
    }
    const auto duties = membership_.receive(incoming, Clock::now());
    std::visit([this](auto& content) { on(std::move(content)); }, incoming);
    act(duties);
  }

  void send(message::ToServer outgoing) {
    membership_.note_speech();
    if (channel_) channel_->send_frame(wire::encode(std::move(outgoing)));
  }

  // Messages, beyond what the membership makes of them

  template <class Message>
  void on(const Message& /*nothing_more*/) {}
  void on(const message::Notice& notice) { announcer_.notice(notice, false); }
  void on(const message::Dismissed& /*dismissal*/) { checks_.abandon(); }
  void on(message::Lead lead) { checks_.lead(std::move(lead)); }
  void on(message::Results results) { checks_.take(std::move(results)); }
  void on(message::Task task) { checks_.tasks().take(std::move(task)); }
  void on(const message::Offers& offers) { checks_.tasks().deliver(offers); }
  void on(const message::Halt& halt) { checks_.tasks().halt(halt); }
  void on(const message::Examine& /*request*/) { start(loop_, examine_workers()); }
  void on(const message::Stop& order) { announcer_.stopping(order, membership_.interruption().has_value()); }

  void on(const message::Waiting& waiting) {
    announcer_.waiting(waiting.summary +
                       (link_.listens_in_doubt() && !placement_.one_command
                            ? text(". {} is not an address of this host, which is node rank 0", placement_.host)
                            : ""));
  }

  void on(const message::Assigned& place) {
    if (!finishing_) watchdog_.cancel();
    announcer_.formed(place);
  }

  void on(const message::Regroup& regroup) {
    checks_.abandon();
    announcer_.regrouping(regroup);
  }

  void on(const message::Checked& checked) {
    const auto report = parse_json(checked.payload).get<CheckReport>();
    wiring_ = report.wiring;
    checks_.tasks().release_ports();
    announcer_.checked(report);
  }

  void on(const message::Spare& /*spare*/) {
    announcer_.is_spare();
    if (is_fit_) send(message::Fit{});
    if (!std::exchange(has_checked_itself_, true)) start(loop_, prove_fit());
  }

  Async<> prove_fit() {
    const auto verdict = co_await checks_.check_alone(join_);
    is_fit_ = verdict.status == exit_status::success;
    if (is_fit_) {
      send(message::Fit{});
    } else if (!finishing_) {
      announcer_.found(parse_json(verdict.payload).get<CheckReport>().findings, true);
      carry_out(duty::Finish{{verdict.status, "this spare failed a check, and leaves", {}, false, true}, true});
    }
  }

  // The membership's duties

  void act(const Duties& duties) {
    for (const auto& next : duties) std::visit([this](const auto& content) { carry_out(content); }, next);
    if (const auto due = membership_.next_tick(); due < tick_at_) {
      tick_.set(tick_at_ = due, [this] {
        tick_at_ = never;
        act(membership_.tick(Clock::now()));
      });
    }
  }

  void carry_out(const duty::Send& order) { send(order.message); }
  void carry_out(const duty::Say& order) { announcer_.notice(order.notice, true); }
  void carry_out(const duty::TellKeeper& order) { tell_keeper_of_lease(keeper_.native_handle(), order.lease_end); }

  void carry_out(const duty::Redial& /*order*/) {
    if (channel_) std::exchange(channel_, nullptr)->reset();
  }

  void carry_out(const duty::FreezeWorkers& order) {
    if (workers_) workers_->signal_everything(order.frozen ? SIGSTOP : SIGCONT);
  }

  void carry_out(const duty::StopWorkers& order) {
    if (!workers_) return;
    workers_->stop(order.signal);
    if (order.kill) workers_->kill();
  }

  void carry_out(const duty::StartWorkers& order) {
    if (finishing_) return;
    const auto context = context_of(order.place, order.attempt);
    preload();
    auto plan = plan_attempt(context, node_);
    if (membership_.hang_seconds() > 0 && scratch_) plan.watch_parent = scratch_->path();
    if (announcer_.started(context)) hint_at_an_unused_store(context);
    workers_ = std::make_shared<Workers>(
        loop_, reaper_, outputs_, preloader_, logs_, std::move(plan),
        [this](Failure failure) { act(membership_.worker_failed(std::move(failure), Clock::now())); },
        [this](message::Vitals vitals) { membership_.report(std::move(vitals)); });
    start(loop_, run_attempt());
  }

  void carry_out(const duty::Finish& order) {
    if (std::exchange(finishing_, true)) return;
    watchdog_.cancel();
    // srun's status is its tasks' highest, and the others carry the job's.
    status_ =
        order.ending.left_out && placement_.console.starts_with("srun") ? exit_status::success : order.ending.status;
    start(loop_, wind_down(order.ending, order.from_server));
  }

  // The workers

  [[nodiscard]] WorkerContext context_of(const message::Assigned& place, int attempt) const {
    return worker_context(
        settings_, node_,
        {place, attempt, wiring_, server_address_, link_.port(), setup_.local.count, placement_.answers_for_slurm});
  }

  void preload() {
    if (settings_.workers.preload.empty()) return;
    const int workers_here = node_.info().workers * setup_.local.count * node_.neighbours().count;
    preloader_.prepare(node_.inventory().python.executable,
                       shared_environment(node_.variables().env(), node_.inventory(), workers_here));
  }

  // Before 2.14, torch expects our store at any tcp:// address, and waits for ever at one of the script's own.
  void hint_at_an_unused_store(const WorkerContext& context) {
    if (link_.server() == nullptr || !context.store_is_served || !torch_is_older_than(node_.inventory(), "2.14"))
      return;
    hint_.set(Clock::now() + unused_store_hint_delay, [this] {
      if (link_.server()->store_was_used() || !workers_) return;
      log::info(
          "no worker has connected to the store at MASTER_PORT yet. If the script gives init_process_group a "
          "tcp:// address of its own, set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1");
    });
  }

  Async<> run_attempt() {
    // A launcher that is killed outright still leaves its checks on record.
    if (announcer_.speaks()) co_await announcer_.write_files();
    co_await workers_->run();
    workers_.reset();
    changed_.notify();
    announcer_.workers_gone();
    act(membership_.workers_gone(Clock::now()));
  }

  Async<> examine_workers() {
    const auto workers = workers_;
    if (!workers) co_return;
    const auto traces = co_await workers->examine();
    send(traces);
  }

  Async<> print_environment() {
    co_await node_.survey();
    const auto report = co_await rehearse(node_, settings_);
    announcer_.checked(report);
    const bool failed =
        std::ranges::any_of(report.findings, [&](const Finding& f) { return settings_.checks.policy.is_fatal(f); });
    const auto problem =
        node_.problem().value_or(EntrypointProblem{failed ? exit_status::check_failed : exit_status::success});
    give_up(problem.status, problem.message);
  }

  // Signals

  Async<> listen_to_keeper() {
    while (true) {
      char byte = 0;
      ErrorCode error;
      co_await asio::async_read(keeper_, asio::buffer(&byte, 1), into(error));
      if (error) leave(exit_status::job_broken);
      if (byte == SIGUSR1 || byte == SIGUSR2) {
        if (workers_) workers_->forward(byte);
      } else if (byte != sibling_agent_ended) {
        on_stop_signal(byte);
      } else if (!membership_.history()) {
        give_up(exit_status::job_broken, "another node ended before the job had formed");
      }
    }
  }

  void on_stop_signal(int signal) {
    const bool first = !membership_.interruption();
    if (first && workers_ && announcer_.speaks()) {
      log::info(text("{}: the workers have {:g} s to stop{}", signal_name(signal), settings_.workers.grace_seconds,
                     signal == SIGINT ? "; Ctrl-C again kills them" : ""));
    }
    if (first && finishing_ && !workers_) hurry();
    act(membership_.signal(signal, signal == SIGINT && ++interrupts_ > 1, Clock::now()));
  }

  // The end

  Async<> wind_down(message::End ending, bool from_server) {
    co_await node_.cancel();
    if (workers_) workers_->stop(SIGTERM);
    while (workers_) co_await changed_.wait();
    preloader_.end();
    if (channel_) channel_->close();

    const auto& interruption = membership_.interruption();
    const bool hands_over = settings_.workers.exec && from_server && ending.status == exit_status::success;
    const bool is_told = placement_.one_command && (ending.told_by_another || ending.left_out);
    const bool has_the_word = !is_told && (setup_.console.claim_final_report() || from_server);
    co_await run_last_hooks(ending, hands_over, has_the_word && !ending.told_by_another);
    if (has_the_word) {
      announcer_.ended(ending);
      co_await announcer_.write_files();
    }
    co_await close_logs();
    // A node that was refused or left out goes on serving the others.
    if (auto* server = link_.server(); server != nullptr && from_server) {
      co_await server->wait_for_end();
      co_await server->wait_for_agents_to_leave(Clock::now() + parting_time);
    }
    // A slow reader gets all the output, unless we were told to stop.
    if (interruption) hurry();
    co_await outputs_.drain(never);
    if (const auto& place = announcer_.place(); hands_over && place && !interruption)
      ask_keeper_to_exec(keeper_.native_handle(), node_command(context_of(*place, 0)));
    // The variables that we hand on may point into it.
    if ((hands_over || settings_.mode == Mode::env) && scratch_ && !list_directory(scratch_->path()).empty())
      scratch_->keep();
    leave(hands_over && interruption ? interruption->status : status_);
  }

  Async<> run_last_hooks(const message::End& ending, bool hands_over, bool reported_here) {
    const Json failure = ending.failure ? Json(*ending.failure) : Json();
    if (ending.failure) {
      const auto diagnosis = co_await node_.diagnose(failure, reported_here);
      announcer_.found(diagnosis, true);
    }
    if (hands_over) co_return;
    const auto findings = co_await node_.clean_up(failure);
    announcer_.found(findings, true);
  }

  Async<> close_logs() {
    const std::function<void()> close = [logs = logs_, temporary = settings_.output.log_dir.empty()] {
      if (const auto kept = logs->close(); temporary && !kept.empty()) log::info("the workers' files are in " + kept);
    };
    if (membership_.history()) co_await run_blocking(loop_, close, Clock::now() + parting_time);
  }

  void hurry() {
    watchdog_.set(Clock::now() + parting_time, [this] { leave(status_); });
  }

  // No destructor runs: a thread may be blocked on the console, a name server or a file system.
  [[noreturn]] void leave(int status) {
    // A closed connection says that the workers do no more. They can take seconds to die, and their peers should hear
    // the true cause before that, so they are frozen first.
    if (workers_) workers_->signal_everything(SIGSTOP);
    if (channel_) channel_->close();
    kill_descendants({}, finishing_ ? Duration(100ms) : kill_patience);
    scratch_.reset();
    ::_exit(status);
  }

  Loop& loop_;
  AgentSetup setup_;
  const Settings& settings_;
  const Placement& placement_;
  Reaper reaper_;
  Outputs outputs_;
  std::optional<TemporaryDirectory> scratch_;
  Node node_;
  ServerLink link_;
  Membership membership_;
  Checks checks_;
  Announcer announcer_;
  Preloader preloader_;
  std::shared_ptr<LogTree> logs_;
  asio::posix::stream_descriptor keeper_;
  std::optional<Monitor> monitor_;
  Condition changed_;
  Alarm tick_;
  Instant tick_at_ = never;
  Alarm watchdog_;
  Alarm hint_;

  std::shared_ptr<Channel> channel_;
  std::string server_address_;
  message::Join join_;
  Wiring wiring_;
  std::shared_ptr<Workers> workers_;
  bool has_checked_itself_ = false;
  bool is_fit_ = false;
  int interrupts_ = 0;
  int status_ = 0;
  bool finishing_ = false;
};

}  // namespace

void run_agent(AgentSetup setup) {
  raise_descriptor_limit();
  Loop loop(1);
  Agent agent(loop, std::move(setup));
  while (true) {
    try {
      loop.run();
    } catch (const LaunchError& error) {
      agent.abort(error.status(), error.what());
    } catch (const std::exception& error) {
      agent.abort(exit_status::internal_error, text("internal error: {}", error.what()));
    }
  }
}

}  // namespace gpulaunch
