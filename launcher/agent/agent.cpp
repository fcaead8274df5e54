#include "launcher/agent/agent.hpp"

#include <csignal>

#include "launcher/agent/announcer.hpp"
#include "launcher/agent/attempt.hpp"
#include "launcher/agent/leader.hpp"
#include "launcher/agent/server_link.hpp"
#include "launcher/agent/tasks.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/process/keeper.hpp"
#include "launcher/process/tree.hpp"
#include "launcher/rendezvous/wire.hpp"
#include "launcher/report/text_report.hpp"

namespace gpulaunch {
namespace {

// How long the server gets to answer a signal or a failure before this node acts alone.
constexpr auto server_patience = 10s;
// A node that cannot run waits this long for the others, to tell them why.
constexpr auto doomed_patience = 10s;
constexpr auto parting_time = 5s;
constexpr auto unused_store_hint_delay = 30s;

message::Terms terms_of(const AgentSetup& setup, const std::string& host) {
  const auto& settings = setup.settings;
  const auto& placement = setup.placement;
  return {.run_id = placement.run_id,
          .command = settings.workers.exec ? "--exec" : std::string(name_of(settings.mode)),
          .min_nodes = placement.nodes.min,
          .max_nodes = placement.nodes.max,
          .max_restarts = settings.rendezvous.max_restarts,
          .join_seconds = settings.rendezvous.join_seconds,
          .last_call_seconds = settings.rendezvous.last_call_seconds,
          .server_host = host,
          .server_rank = placement.node_rank};
}

class Agent {
 public:
  Agent(Loop& loop, AgentSetup setup)
      : loop_(loop),
        setup_(std::move(setup)),
        settings_(setup_.settings),
        placement_(setup_.placement),
        reaper_(loop),
        outputs_(loop, setup_.console),
        scratch_(std::in_place, setup_.env, "gpulaunch-"),
        node_(loop, reaper_, settings_, setup_.builtins, setup_.env, placement_, setup_.local, scratch_->path()),
        link_(loop, placement_, terms_of(setup_, node_.info().host), settings_.rendezvous, std::move(setup_.listener)),
        tasks_(
            loop, node_, [this](const auto& outgoing) { send(outgoing); }, link_, placement_.loopback_only),
        announcer_(loop, outputs_, settings_, node_, setup_.env),
        logs_(std::make_shared<LogTree>(settings_.output, setup_.env)),
        keeper_(loop, setup_.keeper.release()),
        changed_(loop),
        watchdog_(loop),
        hint_(loop) {
    log::route_to([this](std::string line) { outputs_[Stream::err].say(std::move(line)); }, settings_.verbosity);
    start(loop, listen_to_keeper());
    start(loop, settings_.mode == Mode::env ? print_environment() : take_part());
  }

  // For an exception, which has ended the coroutine that threw it.
  void abort(int status, const std::string& reason) {
    if (finishing_) hurry();
    give_up(status, reason);
  }

 private:
  // Ends the launch on this node's own account.
  void give_up(int status, const std::string& reason) { finish({status, reason}, false); }

  // The way of a job

  Async<> take_part() {
    auto deadline = Clock::now() + from_seconds(settings_.rendezvous.join_seconds);
    co_await link_.host_if_ours();
    co_await node_.survey();
    if (const auto problem = node_.problem(); problem && !finishing_) {
      if (!placement_.one_machine) log::error(problem->message);
      watchdog_.set(Clock::now() + doomed_patience,
                    [this, status = problem->status] { give_up(status, "the other nodes were not told"); });
    }
    while (!finishing_ && !place_) {
      channel_ = co_await link_.connect(deadline);
      node_.set_address(channel_->local_address());
      send(make_join());
      // The server ends a job that does not form, but its timeout may be longer than ours.
      if (link_.server() == nullptr) channel_->close_at(deadline + 1s);
      co_await listen_to_server();
      if (!place_ && Clock::now() >= deadline) {
        give_up(exit_status::job_broken,
                text("the job did not form within {:g} s. {}", settings_.rendezvous.join_seconds, attendance_));
      }
      if (!place_) co_await pause_for(loop_, 200ms);
    }
    lose_server("its connection closed");
  }

  [[nodiscard]] message::Join make_join() {
    const auto& workers = settings_.workers;
    const NodeReport report{
        .facts = node_.info().facts,
        .findings = condense(node_.findings()),
        .plugins = collect(node_.plugins(), &PluginRunner::name),
        .strict = settings_.checks.policy.strict,
        .problem = node_.problem(),
        .entrypoint = workers.entrypoint.empty() ? "" : fs::path(workers.entrypoint.front()).filename().string(),
        .address = channel_->local_address(),
        .server_address = channel_->peer_address(),
        .local_addr = placement_.port_is_promised || placement_.one_machine ? "" : settings_.rendezvous.local_addr,
        .why_no_store = why_no_store(workers, node_.inventory(), setup_.env),
        .jax = node_.inventory().python.jax};
    return {.terms = terms_of(setup_, ""),
            .host = node_.info().host,
            .role = workers.role,
            .workers = node_.info().workers,
            .node_rank = placement_.one_machine ? setup_.local.index : placement_.node_rank,
            .rank_may_repeat = placement_.rank_may_repeat,
            .scheduler_index = placement_.scheduler_index,
            .console = placement_.console,
            .hosts_server = link_.server() != nullptr,
            .shares_host = node_.neighbours().count > 1,
            .grace_seconds = workers.grace_seconds,
            .decision_seconds = longest_decision_seconds(node_),
            .payload = dump_json(report)};
  }

  Async<> listen_to_server() {
    while (true) {
      const auto body = co_await channel_->read_frame();
      if (!body || finishing_) co_return;
      message::ToAgent incoming;
      try {
        incoming = wire::read_to_agent(*body);
      } catch (const std::exception& error) {
        throw LaunchError(exit_status::job_broken, text("a message from {} arrived damaged: {}", link_.endpoint(),
                                                        json_problem(error).substr(0, 200)));
      }
      std::visit([this](auto& content) { on(std::move(content)); }, incoming);
    }
  }

  void send(const message::ToServer& outgoing) {
    if (channel_) channel_->send_frame(wire::encode(outgoing));
  }

  // Where several nodes share a console, one of them speaks for the job.
  [[nodiscard]] bool speaks() const {
    return place_ && placement_.one_command ? place_->node_rank == 0 : node_.speaks_first();
  }

  void on(const message::Refused& refusal) {
    finish({exit_status::job_broken, text("the job at {} refused this node: {}", link_.endpoint(), refusal.reason)},
           true);
  }

  void on(const message::Waiting& waiting) {
    attendance_ = waiting.summary;
    if (!speaks()) return;
    log::info(text("waiting: {}{}", attendance_,
                   link_.listens_in_doubt()
                       ? text(". {} is not an address of this host, which is node rank 0", placement_.host)
                       : ""));
  }

  void on(message::Assigned place) {
    channel_->stay_open();
    if (!interrupted_) watchdog_.cancel();
    announcer_.formed(place);
    place_ = std::move(place);
  }

  void on(message::Lead lead) { start(loop_, lead_checks(std::move(lead))); }

  Async<> lead_checks(message::Lead lead) {
    Leader leader(node_, settings_, placement_, lead,
                  [this](message::OpenRound round) { return run_round(std::move(round)); });
    const auto verdict = co_await leader.conduct();
    send(verdict);
  }

  Async<message::Results> run_round(message::OpenRound round) {
    results_.reset();
    send(round);
    while (!results_) co_await changed_.wait();
    co_return std::move(*results_);
  }

  void on(message::Results results) {
    results_ = std::move(results);
    changed_.notify();
  }

  void on(message::Task task) { start(loop_, tasks_.perform(std::move(task))); }
  void on(const message::Offers& offers) { tasks_.deliver(offers); }
  void on(const message::Halt& halt) { tasks_.halt(halt); }

  void on(const message::Checked& checked) {
    const auto report = parse_json(checked.payload).get<CheckReport>();
    wiring_ = report.wiring;
    tasks_.release_ports();
    announcer_.checked(report, speaks());
  }

  void on(const message::Start& order) {
    if (!place_) return;
    if (interrupted_) {
      send(message::WorkersGone{order.attempt});
      return;
    }
    watchdog_.cancel();
    failure_.reset();
    told_to_stop_ = false;
    if (order.after && speaks()) {
      for (const auto& line : describe_failure(*order.after)) log::error(line);
      log::error(text("restarting every worker ({} of {})", order.attempt, place_->max_restarts));
    }
    const auto context = context_of(*place_, order.attempt);
    if (order.attempt == 0) announce_start(context);
    workers_ = std::make_unique<Workers>(
        loop_, reaper_, outputs_, logs_, plan_attempt(context, node_),
        [this, attempt = order.attempt](Failure failure) { on_failure(attempt, std::move(failure)); });
    start(loop_, run_attempt(order.attempt));
  }

  [[nodiscard]] WorkerContext context_of(const message::Assigned& place, int attempt) const {
    return worker_context(settings_, node_,
                          {place, attempt, wiring_, channel_->peer_address(), link_.port(), setup_.local.count,
                           placement_.answers_for_slurm});
  }

  void announce_start(const WorkerContext& context) {
    if (speaks() && context.workers_on_machine > 1 && !context.env.contains("OMP_NUM_THREADS")) {
      log::info("OMP_NUM_THREADS is 1, since the workers share this machine; set it yourself to change that");
    }
    // Before 2.14, torch expects our store at any tcp:// address, and waits for ever at one of the script's own.
    if (link_.server() == nullptr || !context.store_is_served || !torch_is_older_than(node_.inventory(), "2.14"))
      return;
    hint_.set(Clock::now() + unused_store_hint_delay, [this] {
      if (link_.server()->store_was_used() || !workers_) return;
      log::info(
          "no worker has connected to the store at MASTER_PORT yet. If the script gives init_process_group a "
          "tcp:// address of its own, set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1");
    });
  }

  Async<> run_attempt(int attempt) {
    // A launcher that is killed outright still leaves its checks on record.
    if (attempt == 0 && speaks()) co_await announcer_.write_files();
    co_await workers_->run();
    workers_.reset();
    changed_.notify();
    send(message::WorkersGone{attempt});
  }

  void on_failure(int attempt, Failure failure) {
    // A worker without peers lost some connection of its own.
    if (failure.kind == FailureKind::communication && place_->world_size == 1) failure.kind = FailureKind::error;
    send(message::WorkerFailed{attempt, failure});
    if (failure_ || told_to_stop_ || interrupted_ || finishing_) return;
    failure_ = std::move(failure);
    watchdog_.set(Clock::now() + server_patience, [this] { lose_server("it stopped answering"); });
  }

  void on(const message::Stop& order) {
    if (!std::exchange(told_to_stop_, true) && speaks() && !interrupted_) {
      log::info(text("stopping the workers: {}", order.reason));
    }
    watchdog_.set(Clock::now() + from_seconds(order.seconds) + server_patience,
                  [this] { lose_server("it stopped answering"); });
    if (!workers_) return;
    workers_->stop(order.signal);
    if (order.kill) workers_->kill();
  }

  void on(message::End ending) { finish(std::move(ending), true); }

  void lose_server(const std::string& how) {
    if (interrupted_) {
      finish(*interrupted_, false);
    } else if (failure_ && failure_->kind != FailureKind::communication) {
      finish({failure_->status, "", failure_}, false);
    } else if (place_) {
      const Failure loss{.kind = FailureKind::lost_node,
                         .host = place_->server_host,
                         .status = exit_status::job_broken,
                         .detail = how + ", and it hosted the rendezvous"};
      finish({loss.status, "", loss}, false);
    }
  }

  Async<> print_environment() {
    co_await node_.survey();
    const auto report = co_await rehearse(node_, settings_);
    announcer_.checked(report, true);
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
      } else if (!place_) {
        give_up(exit_status::job_broken, "another node ended before the job had formed");
      }
    }
  }

  void on_stop_signal(int signal) {
    const bool kill = signal == SIGINT && ++interrupts_ > 1;
    const bool first = !interrupted_;
    if (first)
      interrupted_ = {exit_status::from_signal(signal),
                      text("stopped: {} received {}", host_name(), signal_name(signal))};
    if (first || kill) send(message::Signalled{signal, kill});
    if (workers_) {
      if (first && speaks()) {
        log::info(text("{}: the workers have {:g} s to stop{}", signal_name(signal), settings_.workers.grace_seconds,
                       signal == SIGINT ? "; Ctrl-C again kills them" : ""));
      }
      workers_->stop(signal);
      if (kill) workers_->kill();
    }
    if (finishing_) {
      if (first && !workers_) hurry();
    } else if (!place_) {
      finish(*interrupted_, false);
    } else if (first && !told_to_stop_) {
      watchdog_.set(Clock::now() + server_patience, [this] { lose_server("it stopped answering"); });
    }
  }

  // The end

  void finish(message::End ending, bool from_server) {
    if (std::exchange(finishing_, true)) return;
    watchdog_.cancel();
    // srun's status is its tasks' highest, and the others carry the job's.
    status_ = ending.left_out && placement_.console.starts_with("srun") ? exit_status::success : ending.status;
    start(loop_, wind_down(std::move(ending), from_server));
  }

  Async<> wind_down(message::End ending, bool from_server) {
    co_await node_.cancel();
    if (workers_) workers_->stop(SIGTERM);
    while (workers_) co_await changed_.wait();
    if (channel_) channel_->close();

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
    if (interrupted_) hurry();
    co_await outputs_.drain(never);
    if (hands_over && place_ && !interrupted_)
      write_all(keeper_.native_handle(), encode_command(node_command(context_of(*place_, 0))));
    // The variables that we hand on may point into it.
    if ((hands_over || settings_.mode == Mode::env) && scratch_ && !list_directory(scratch_->path()).empty())
      scratch_->keep();
    leave(hands_over && interrupted_ ? interrupted_->status : status_);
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
    if (place_) co_await run_blocking(loop_, close, Clock::now() + parting_time);
  }

  void hurry() {
    watchdog_.set(Clock::now() + parting_time, [this] { leave(status_); });
  }

  // No destructor runs: a thread may be blocked on the console, a name server or a file system.
  [[noreturn]] void leave(int status) {
    // First, since workers can take seconds to die, and their peers should hear the true cause before that.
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
  Tasks tasks_;
  Announcer announcer_;
  std::shared_ptr<LogTree> logs_;
  asio::posix::stream_descriptor keeper_;
  Condition changed_;
  Alarm watchdog_;
  Alarm hint_;

  std::shared_ptr<Channel> channel_;
  std::string attendance_;
  std::optional<message::Assigned> place_;
  std::optional<message::Results> results_;
  Wiring wiring_;
  std::unique_ptr<Workers> workers_;
  std::optional<Failure> failure_;  // this node's first, in case the server never answers
  bool told_to_stop_ = false;
  std::optional<message::End> interrupted_;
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
