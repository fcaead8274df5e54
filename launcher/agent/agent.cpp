#include "launcher/agent/agent.hpp"

#include <csignal>
#include "launcher/agent/attempt_plan.hpp"
#include "launcher/agent/epilogue.hpp"
#include "launcher/agent/host_memory.hpp"
#include "launcher/agent/join_message.hpp"
#include "launcher/agent/requeue.hpp"
#include "launcher/agent/server_link.hpp"
#include "launcher/agent/time_limit.hpp"
#include "launcher/base/durations.hpp"
#include "launcher/checks/leadership.hpp"
#include "launcher/process/keeper_link.hpp"
#include "launcher/process/stop_signals.hpp"
#include "launcher/protocol/job_address.hpp"
#include "launcher/protocol/session.hpp"
#include "launcher/report/metrics.hpp"
#include "launcher/report/reporter.hpp"
#include "launcher/server/server_process.hpp"

namespace gpulaunch {
namespace {

// A node that cannot run waits this long for the others, to tell them why.
constexpr auto doomed_node_timeout = 10s;
constexpr auto redial_pause = 200ms;
constexpr auto unused_store_hint_delay = 30s;
// What is left to do once the workers are gone gets this long after a signal, and less after a second Ctrl-C.
constexpr Duration exit_time = 5s;
constexpr Duration urgent_exit_time = 1s;
constexpr Duration least_stage_time = 500ms;
// For a server to pass on why its own node has quit.
constexpr auto last_relay_time = 2s;

class Agent {
 public:
  Agent(Loop& loop, AgentSetup setup)
      : loop_(loop),
        setup_(std::move(setup)),
        placement_(setup_.placement),
        mode_(setup_.node.job.command),
        signals_(setup_.node.workers.stop_signals, setup_.node.workers.grace_seconds),
        keeper_(loop, std::move(setup_.keeper)),
        reaper_(loop),
        outputs_(loop, setup_.console),
        scratch_(setup_.directories.scratch.make()),
        caller_(loop, std::move(setup_.caller), scratch_, setup_.env),
        node_(loop, reaper_, setup_.node, setup_.builtins, setup_.env, placement_, setup_.local, scratch_),
        reporter_(loop, outputs_, setup_.reports, setup_.env,
                  {mode_, node_.info().host, setup_.node.job.python, placement_.one_command, node_.prints_progress(),
                   placement_.one_machine}),
        link_(loop, reaper_, placement_, setup_.rendezvous, setup_.env, std::move(setup_.listener),
              [this](Fd listener) { start_server(std::move(listener)); }),
        session_(
            loop, host_name(), setup_.rendezvous.join_seconds,
            [this](message::ToAgent& incoming) {
              std::visit([this](auto& content) { on(std::move(content)); }, incoming);
            },
            [this](const NodeAction& action) {
              std::visit([this](const auto& content) { carry_out(content); }, action);
            }),
        tasks_(loop, node_, sender(), placement_.loopback_only, setup_.rendezvous.store_clients),
        leadership_(loop, node_,
                    {placement_.one_machine, placement_.port_is_promised, !setup_.rendezvous.store_clients.empty()},
                    sender()),
        preloader_(loop, reaper_, setup_.node.workers, setup_.node.checks, setup_.output),
        monitors_(loop, node_),
        host_memory_(loop, mode_ == Mode::env ? "" : setup_.bad_hosts_file, reporter_),
        slurm_(loop, reaper_, setup_.env),
        time_limit_(loop, setup_.stop, setup_.launched,
                    {[this](PlannedStop stop) { stop_as_planned(std::move(stop)); },
                     [this](std::string words) { reporter_.publish(event::Notice{{std::move(words)}}); }}),
        logs_(std::make_shared<LogTree>(setup_.output, setup_.directories.logs)),
        stage_(loop),
        in_job_(loop),
        has_workers_(loop),
        stage_alarm_(loop),
        reminder_(loop) {
    node_.on_environment([this] { preload(); });
    reporter_.on_event([this](const Event& event) { host_memory_.take(event); });
  }

  // A node's life. A stage ends by itself, by an exception, or by being cancelled; the next one follows in any case.
  Async<> live() {
    start(loop_, obey_keeper());
    auto first_stage = mode_ == Mode::env ? work_out_environment() : take_part();
    co_await run_stage(std::move(first_stage));
    co_await run_stage(leave_job());
    Epilogue epilogue(loop_, setup_, node_, reporter_, ending_.value(), reports_ending_);
    co_await run_stage(epilogue.report_ending());
    co_await run_stage(epilogue.run_last_hooks(hands_over()));
    co_await run_stage(epilogue.complete_report(exit_time));
    co_await run_stage(leave_word_for_later_jobs());
    co_await run_stage(serve_the_others());
    co_await run_stage(link_.withdraw());
    co_await run_stage(prepare_hand_over());
    // A slow reader gets all the output, unless we were told to stop.
    if (signals_.first() != 0) hurry(exit_time);
    co_await run_stage(outputs_.drain(never));
    co_await run_stage(answer_caller());
    exit();
  }

  // For an exception, from any coroutine or handler.
  void fail(const LaunchError& error) {
    if (ending_) return log::error(error.what());
    give_up({error.status(), error.what()});
  }

 private:
  // Ends the launch on this node's own account.
  void give_up(const message::End& ending) {
    session_.quit(ending);
    // An exception may have lost the Session's own Finish.
    if (!ending_) carry_out(node_action::Finish{ending});
  }

  Async<> run_stage(Async<> stage) {
    stage_.start(std::move(stage));
    if (exit_by_ != never) hurry(exit_time);
    co_await stage_.wait();
  }

  // Cuts short the stage that runs when that time is up, and each one after it.
  void hurry(Duration time) {
    exit_by_ = std::min(exit_by_, Clock::now() + time);
    stage_alarm_.set(std::max(exit_by_, Clock::now() + least_stage_time), [this] {
      if (const auto& interruption = session_.membership().interruption()) give_up(*interruption);
      stage_.cancel();
    });
  }

  // In the job

  Async<> take_part() {
    const auto join_deadline = Clock::now() + from_seconds(setup_.rendezvous.join_seconds);
    if (setup_.metrics)
      metrics_.emplace(loop_, std::move(setup_.metrics), setup_.rendezvous.token,
                       [this] { return node_metrics(reporter_.state(), session_.membership()); });
    host_memory_.start_reading();
    co_await link_.host_if_ours(join_deadline);
    const auto survey_start = Clock::now();
    co_await node_.survey();
    // The server may have given up meanwhile, which would look like a fault of the network.
    if (const double seconds = to_seconds(Clock::now() - survey_start); seconds >= setup_.rendezvous.join_seconds)
      log::warn(text("reading this node's devices and software took {}, which is all of --join-timeout",
                     describe_duration(seconds)));
    co_await host_memory_.settle();
    if (const auto problem = node_.problem()) {
      if (!placement_.one_machine) log::error(problem->message);
      reminder_.set(Clock::now() + doomed_node_timeout,
                    [this, status = problem->status] { give_up({status, "the other nodes were not told"}); });
    }
    co_await throw_if_cancelled();
    // The job forms and is checked through the server's messages, and then the Session starts an attempt.
    in_job_.start(stay_connected(join_deadline));
    while (!ending_ || workers_) {
      while (!workers_) co_await has_workers_.wait();
      co_await run_attempt();
    }
  }

  Async<> run_attempt() {
    // A launcher that is killed outright still leaves its checks on record.
    if (reporter_.state().prints) co_await reporter_.write_files();
    monitors_.start([this, attempt = reporter_.state().attempt](Findings findings) {
      session_.send(message::Monitored{attempt, std::move(findings)});
    });
    co_await workers_->run();
    auto ends = std::exchange(workers_, nullptr)->stop_ends();
    reporter_.publish(event::WorkersGone{});
    session_.workers_gone(std::move(ends));
    co_await monitors_.close();
  }

  Async<> stay_connected(Instant join_deadline) {
    while (true) {
      ServerConnection connection;
      if (session_.membership().history()) {
        connection = co_await link_.reconnect();
      } else {
        connection = co_await link_.connect(join_deadline);
      }
      if (connection.channel) {
        note_addresses(*connection.channel);
        co_await session_.run(connection, join_message());
        abandon_checks();
      }
      if (connection.nobody_listens) session_.nobody_listens();
      co_await pause_for(loop_, redial_pause);
    }
  }

  Async<> check_spare() {
    const auto verdict = co_await leadership_.check_alone(join_message(), tasks_);
    is_ready_spare_ = verdict.status == exit_status::success;
    if (*is_ready_spare_) co_return session_.send(message::SpareReady{});
    reporter_.publish(event::Found{parse_json(verdict.payload).get<CheckReport>().findings});
    give_up({verdict.status, "this spare failed a check, and leaves", {}, false, true});
  }

  Async<> work_out_environment() {
    co_await node_.survey();
    const auto report = co_await configure_alone(node_);
    reporter_.publish(event::Checked{report});
    const auto& policy = setup_.node.checks.policy;
    const bool failed = std::ranges::any_of(report.findings, [&](const Finding& f) { return policy.is_fatal(f); });
    const auto problem =
        node_.problem().value_or(EntrypointProblem{failed ? exit_status::check_failed : exit_status::success});
    give_up({problem.status, problem.message});
  }

  // After the job

  Async<> leave_job() {
    workers_.reset();
    preloader_.end();
    session_.close();
    const auto& ending = ending_.value();
    const bool is_told = placement_.one_command && (ending.told_by_another || ending.left_out);
    reports_ending_ = !is_told && (setup_.console.claim_final_report() || ended_by_server_);
    if (reports_ending_) describe_node();
    co_await monitors_.close();
    co_await node_.close();
    for (auto* scope : {&in_job_, &tasks_.running(), &leadership_.running()})
      co_await scope->wait(Clock::now() + exit_time);
  }

  Async<> leave_word_for_later_jobs() {
    co_await host_memory_.settle();
    if (setup_.most_requeues == 0 || !reporter_.state().speaks_for_job) co_return;
    const RequeueTerms terms{setup_.most_requeues, signals_.first() != 0, host_memory_.names()};
    co_await requeue_if_due(slurm_, reporter_, terms);
  }

  // A node that was refused or left out goes on hosting the server.
  Async<> serve_the_others() {
    if (!server_) co_return;
    const bool job_goes_on = ended_by_server_ || ending_->left_out;
    co_await server_->finish(job_goes_on ? never : Clock::now() + (reporter_.state().place ? last_relay_time : 0s));
  }

  [[nodiscard]] bool hands_over() const {
    return setup_.node.workers.exec && ended_by_server_ && ending_->status == exit_status::success;
  }

  Async<> prepare_hand_over() {
    const auto& place = reporter_.state().place;
    if (hands_over() && place) successor_ = plan_hand_over(context_of(*place, 0), scratch_);
    co_return;
  }

  Async<> answer_caller() {
    auto state = reporter_.state();
    state.ending = ending_;
    return caller_.answer(std::move(state), reports_ending_);
  }

  [[noreturn]] void exit() {
    int status = ending_->status;
    // srun's status is its tasks' highest, and the others carry the job's.
    if (ending_->left_out && placement_.console.starts_with("srun")) status = exit_status::success;
    // That output is the result of doctor and env.
    const bool lost_output = reporter_.lost_a_file() || setup_.console.has_failed(Stream::out);
    if (mode_ != Mode::run && lost_output && status == exit_status::success) status = exit_status::output_failed;
    if (hands_over() && signals_.first() != 0) {
      status = exit_status::from_signal(signals_.first());
    } else if (successor_) {
      keeper_.ask_to_exec(*successor_);
    } else if (hands_over() && reporter_.state().place) {
      status = exit_status::internal_error;
    }
    kill_descendants({}, 100ms);
    // The variables that we hand on may point into it.
    const bool keeps_scratch = (hands_over() || mode_ == Mode::env) && !list_directory(scratch_).empty();
    if (!keeps_scratch) setup_.directories.remove();
    // No destructor runs: a thread may be blocked on the console, a name server or a file system.
    ::_exit(status);
  }

  // What the server says, beyond what the Session makes of it

  void on(const auto& /*nothing_more*/) {}
  void on(const message::Notice& notice) { reporter_.publish(event::Notice{notice, false}); }
  void on(message::Overview overview) { reporter_.publish(event::Overview{std::move(overview.ranks)}); }
  void on(const message::Monitored& monitored) { reporter_.publish(event::Monitored{monitored.findings}); }
  void on(const message::Evicted& /*eviction*/) { abandon_checks(); }
  void on(message::Lead lead) { leadership_.take(std::move(lead)); }
  void on(message::Results results) { leadership_.take(std::move(results)); }
  void on(message::Task task) { tasks_.take(std::move(task)); }
  void on(const message::Offers& offers) { tasks_.deliver(offers); }
  void on(const message::Halt& halt) { tasks_.halt(halt); }
  void on(const message::Stop& order) { reporter_.publish(event::Stopping{order, signals_.first() != 0}); }

  void on(const message::Waiting& waiting) {
    const bool may_be_misaddressed = link_.listens_in_doubt() && !placement_.one_command;
    const auto doubt = text(". {} is not an address of this host, which is node rank 0", placement_.host);
    const auto& hint = placement_.waiting_hint;
    reporter_.publish(
        event::Waiting{waiting.summary + (may_be_misaddressed ? doubt : "") + (hint.empty() ? "" : ". " + hint)});
  }

  void on(const message::Assigned& place) {
    if (node_.problem()) reminder_.cancel();
    reporter_.publish(event::Formed{place});
    const bool has_slurm_limit = setup_.stop.signal != 0 && !slurm_.job_id().empty();
    if (has_slurm_limit && place.node_rank == 0 && !std::exchange(follows_slurm_, true))
      in_job_.start(time_limit_.follow_slurm(slurm_, setup_.env));
  }

  void on(const message::Spare& /*spare*/) {
    reporter_.publish(event::Spare{});
    if (is_ready_spare_ == true) session_.send(message::SpareReady{});
    if (is_ready_spare_) return;
    is_ready_spare_ = false;
    in_job_.start(check_spare());
  }

  void on(const message::Regroup& regroup) {
    abandon_checks();
    reporter_.publish(event::Regrouping{regroup});
  }

  void on(const message::Checked& checked) {
    event::Checked event{parse_json(checked.payload).get<CheckReport>()};
    wiring_ = event.report.wiring;
    tasks_.release_ports();
    if (!event.report.earlier_checks_stand) describe_node();
    reporter_.publish(std::move(event));
  }

  void on(const message::CollectEvidence& request) {
    if (workers_) workers_->take_evidence(request);
  }

  void on(const message::Look& look) {
    if (look.at_stacks && workers_) return workers_->take_stacks(look);
    const int first_rank = reporter_.state().place.value_or(message::Assigned()).first_rank;
    session_.send(message::Seen{look.attempt, look.look, {}, surroundings_of_workers(node_, monitors_, first_rank)});
  }

  // What the Session decides

  void carry_out(const auto& /*done_by_the_session*/) {}
  void carry_out(const node_action::Say& order) { reporter_.publish(event::Notice{order.notice, true}); }
  void carry_out(const node_action::TellKeeper& order) { keeper_.renew_lease(order.lease_end); }

  void carry_out(const node_action::FreezeWorkers& order) {
    if (workers_) workers_->signal_everything(order.frozen ? SIGSTOP : SIGCONT);
  }

  void carry_out(const node_action::StopWorkers& order) {
    if (workers_ && order.planned) workers_->stop_to_save(order.signal, from_seconds(order.planned->grace_seconds));
    if (workers_) workers_->stop(order.signal);
    if (workers_ && order.kill) workers_->kill();
  }

  void carry_out(const node_action::StartWorkers& order) {
    if (ending_) return;
    const auto context = context_of(order.place, order.attempt);
    preload();
    const Watching watching{scratch_, session_.membership().hang_seconds() > 0,
                            reporter_.state().overruled.has_value()};
    auto plan = plan_attempt(context, node_, watching);
    plan.site_errors = setup_.site_errors;
    plan.is_last = !terms_of(setup_.rendezvous, placement_, node_).can_regroup();
    reporter_.publish(event::Started{order.attempt, order.place.first_rank, context.workers,
                                     context.workers_on_machine > 1 && !context.env.contains("OMP_NUM_THREADS")});
    if (reporter_.state().attempts == 1) hint_at_an_unused_store(context);
    WorkerReports reports{[this](Failure failure) { session_.worker_failed(std::move(failure)); },
                          [this](message::Progress progress) { session_.report(std::move(progress)); }, sender()};
    workers_ =
        std::make_unique<Workers>(loop_, reaper_, outputs_, preloader_, logs_, std::move(plan), std::move(reports));
    node_.hold_driver();
    has_workers_.notify();
  }

  // Workers that still run get their grace before the first stage ends.
  void carry_out(const node_action::Finish& order) {
    if (ending_) return;
    ending_ = order.ending;
    ended_by_server_ = order.from_server;
    if (!ending_->left_out && (order.from_server || server_)) keeper_.job_ended();
    reminder_.cancel();
    time_limit_.cancel();
    in_job_.cancel();
    abandon_checks();
    workers_ ? workers_->stop(SIGTERM) : stage_.cancel();
  }

  // What the keeper passes on

  Async<> obey_keeper() {
    while (const auto byte = co_await keeper_.receive()) {
      if (signals_.hear(*byte)) {
        on_stop_signal(*byte);
      } else if (*byte != sibling_agent_ended) {
        pass_on(*byte);
      } else if (!session_.membership().history()) {
        give_up({exit_status::job_broken, "another node ended before the job had formed"});
      }
    }
    // A closed connection says that the workers do no more. They can take seconds to die, and their peers should hear
    // the true cause before that, so they are frozen first.
    if (workers_) workers_->signal_everything(SIGSTOP);
    session_.close();
    kill_descendants();
    setup_.directories.remove();
    ::_exit(exit_status::job_broken);
  }

  void pass_on(int signal) {
    if (!workers_) return;
    workers_->forward(signal);
    reporter_.publish(event::Notice{{signal_name(signal) + ": passed on to the workers", false}, false});
  }

  void on_stop_signal(int signal) {
    if (!session_.membership().interruption() && workers_ && reporter_.state().prints) {
      log::info(text("{}: the workers have {:g} s to stop{}", signal_name(signal), setup_.node.workers.grace_seconds,
                     signal == SIGINT ? "; Ctrl-C again kills them" : ""));
    }
    if (signals_.is_urgent()) hurry(urgent_exit_time);
    if (ending_ && !workers_) hurry(exit_time);
    if (workers_) workers_->cut_saving_short(signal);
    session_.signal({signal, signals_.is_urgent()});
  }

  void stop_as_planned(PlannedStop stop) {
    stop.script = setup_.node.workers.entrypoint.front();
    session_.signal({setup_.stop.signal, false, std::move(stop)});
  }

  // Parts

  SendToServer sender() {
    return [this](message::ToServer outgoing) { session_.send(std::move(outgoing)); };
  }

  void start_server(Fd listener) {
    const auto& rendezvous = setup_.rendezvous;
    const ServerProcess::Setup server{terms_of(rendezvous, placement_, node_), rendezvous.token,
                                      rendezvous.store_clients, setup_.reports.verbosity, setup_.env};
    keeper_.name_server(server_.emplace(loop_, reaper_, outputs_, std::move(listener), server).pid());
  }

  void note_addresses(const Channel& channel) {
    server_address_ = channel.peer_address();
    node_.set_address(channel.local_address());
    tasks_.set_server_port(link_.port());
    if ((server_ || placement_.starter_hosts_server) && mode_ == Mode::run && !setup_.node.workers.exec)
      save_job_address(scratch_, {server_address_, link_.port(), setup_.rendezvous.token, placement_.run_id,
                                  value_of(setup_.env, "SLURM_JOB_ID")});
  }

  message::Join join_message() {
    const bool wants_overview = !setup_.reports.html_file.empty() || (metrics_ && placement_.one_machine);
    return make_join(setup_.rendezvous, placement_, node_,
                     {setup_.local, server_.has_value(), server_address_, wants_overview, host_memory_.names()});
  }

  void abandon_checks() {
    tasks_.running().cancel();
    leadership_.running().cancel();
  }

  void describe_node() {
    reporter_.publish(event::Described{node_.info().workers, node_.inventory(), node_.variables().explained()});
  }

  [[nodiscard]] WorkerContext context_of(const message::Assigned& place, int attempt) const {
    return worker_context(node_, {place, attempt, wiring_, server_address_, link_.port(), setup_.local.count,
                                  placement_.answers_for_slurm});
  }

  void preload() {
    if (!setup_.node.workers.preload || ending_) return;
    const int workers_here = node_.size().local_world_size * setup_.local.count;
    preloader_.prepare(node_.inventory().python.executable,
                       shared_environment(node_.variables().env(), node_.inventory(), workers_here));
  }

  // Before 2.14, torch expects our store at any tcp:// address, and waits for ever at one of the script's own.
  void hint_at_an_unused_store(const WorkerContext& context) {
    if (!server_ || !context.store_is_served || !torch_is_older_than(node_.inventory(), "2.14")) return;
    reminder_.set(Clock::now() + unused_store_hint_delay, [this] {
      if (!workers_) return;
      server_->say_if_store_is_unused(
          "no worker has connected to the store at MASTER_PORT yet. If the script gives init_process_group a "
          "tcp:// address of its own, set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1");
    });
  }

  Loop& loop_;
  AgentSetup setup_;
  const Placement& placement_;
  Mode mode_;
  StopSignals signals_;
  KeeperLink keeper_;
  Reaper reaper_;
  Outputs outputs_;
  fs::path scratch_;
  Caller caller_;
  Node node_;
  Reporter reporter_;
  ServerLink link_;
  Session session_;
  Tasks tasks_;
  Leadership leadership_;
  Preloader preloader_;
  Monitors monitors_;
  HostMemory host_memory_;
  SlurmController slurm_;
  TimeLimit time_limit_;
  std::shared_ptr<LogTree> logs_;
  std::optional<ServerProcess> server_;
  std::optional<MetricsServer> metrics_;
  Scope stage_;
  Scope in_job_;  // what runs beside take_part
  Condition has_workers_;
  Alarm stage_alarm_;
  Alarm reminder_;

  std::string server_address_;
  Wiring wiring_;
  std::unique_ptr<Workers> workers_;
  std::optional<bool> is_ready_spare_;  // set once its check has begun
  std::optional<message::End> ending_;
  std::optional<Command> successor_;  // under --exec
  bool follows_slurm_ = false;
  bool ended_by_server_ = false;
  bool reports_ending_ = false;  // of the nodes that share a console, one does
  Instant exit_by_ = never;
};

}  // namespace

void run_agent(AgentSetup setup) {
  raise_descriptor_limit();
  Loop loop(1);
  Agent agent(loop, std::move(setup));
  run_for_ever(loop, agent.live(), [&](const std::exception& error) { agent.fail(as_launch_error(error)); });
}

}  // namespace gpulaunch
