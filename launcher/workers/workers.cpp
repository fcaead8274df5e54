#include "launcher/workers/workers.hpp"

#include <csignal>

#include "launcher/base/durations.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/process/tree.hpp"
#include "launcher/watch/node_facts.hpp"

namespace gpulaunch {
namespace {

// For what workers leave running when they end by themselves.
constexpr Duration leftover_grace = 3s;
// The console or the log directory may be blocked, and the job's end must not wait for them.
constexpr auto evidence_time = 500ms;
constexpr auto stdout_time = 50ms;
constexpr auto facts_time = 300ms;
constexpr auto log_directory_time = 60s;
constexpr std::size_t max_error_file = 1U << 20U;

}  // namespace

Workers::Workers(Loop& loop, Reaper& reaper, Outputs& outputs, Preloader& preloader, std::shared_ptr<LogTree> logs,
                 AttemptPlan plan, WorkerReports tell)
    : loop_(loop),
      reaper_(reaper),
      outputs_(outputs),
      preloader_(preloader),
      logs_(std::move(logs)),
      plan_(std::move(plan)),
      tell_(std::move(tell)),
      watch_(loop, plan_.watch),
      reports_(loop),
      watching_(loop),
      grace_(loop),
      oom_kills_before_(count_oom_kills()) {}

Async<> Workers::supervise() {
  const auto open = [logs = logs_, id = plan_.run_id, attempt = plan_.attempt, names = plan_.names,
                     world_size = plan_.watch.world_size] {
    return logs->open_attempt(id, attempt, names, std::ssize(names) < world_size);
  };
  auto logs = co_await call_blocking(loop_, open, Clock::now() + log_directory_time);
  if (!logs) {
    log::warn("the log directory does not answer, so all output goes to the console");
    logs.emplace(plan_.names.size());
  }
  co_await watch_.install(collect(plan_.names, &WorkerName::rank));
  if (!plan_.timer_file.empty()) co_await serve_timers();
  // The wait for the imports has its own limit, and is no hang.
  tell_.progress({.attempt = plan_.attempt});
  forks_ = co_await preloader_.can_fork(plan_.commands, stopping_);
  for (std::size_t i = 0; i < plan_.names.size() && !stopping_; ++i)
    co_await start_worker(plan_.commands[i], plan_.names[i], std::move((*logs)[i]));
  if (plan_.is_last) preloader_.retire();

  watching_.start(keep_watch());
  auto& changes = reaper_.changes();
  while (any_running() && give_up_ == never) co_await changes.wait();
  if (give_up_ != never || processes().empty()) co_return;
  end_leftovers();
  while (give_up_ == never && !processes().empty()) co_await changes.wait();
}

Async<> Workers::clear_up() {
  while (Clock::now() < give_up_ && (any_running() || !processes().empty())) {
    kill();
    co_await reaper_.changes().wait(give_up_);
  }
  grace_.cancel();
  if (const auto stuck = processes(); !stuck.empty()) log::warn(describe_unkillable(stuck));
  co_await reports_.wait();
  // Now, since their numbers may soon be other processes'.
  for (auto& worker : workers_) {
    if (planned_signal_ != 0 && worker.process) {
      const auto status = worker.process->status();
      stop_ends_.push_back(judge_stop(status.value_or(ExitStatus{.signal = SIGKILL}), planned_signal_,
                                      !worker.lacks_handler, !status || worker.ended_at >= grace_end_));
    }
    worker.process.reset();
  }
  co_await outputs_.drain(Clock::now() + evidence_time);
  for (const auto stream : {Stream::out, Stream::err}) outputs_[stream].read_ahead();
  co_await watching_.close();
}

std::vector<ProcessEntry> Workers::processes() const {
  auto others = reaper_.owned();
  for (const auto& worker : workers_) {
    if (worker.process) others.erase(worker.process->pid());
  }
  return descendants(others);
}

WatchedWorker Workers::watched(const Worker& worker) const {
  WatchedWorker seen{.rank = worker.name.rank,
                     .stem = watch_.stem_of(worker.name.rank),
                     .log_directory = fs::path(worker.error_file).parent_path(),
                     .errors = worker.errors->get(),
                     .bytes_printed = *worker.printed,
                     .has_failed = !worker.process};
  if (!worker.process) return seen;
  if (const auto status = worker.process->status()) {
    seen.has_failed = !status->succeeded();
    seen.ended_seconds_ago = to_seconds(Clock::now() - worker.ended_at);
  } else {
    seen.pid = worker.process->pid();
  }
  return seen;
}

std::vector<WatchedWorker> Workers::watched() const {
  return collect(workers_, [this](const Worker& worker) { return watched(worker); });
}

Async<> Workers::keep_watch() {
  while (true) {
    co_await pause_for(loop_, 1s);
    auto progress = co_await watch_.look(watched(), outputs_.is_blocked());
    if (any_running()) tell_.progress(std::move(progress));
  }
}

Async<> Workers::serve_timers() {
  const auto make = [path = plan_.timer_file] { return make_timer_pipe(path); };
  auto pipe = co_await call_blocking(loop_, make, Clock::now() + log_directory_time);
  if (!pipe) throw std::system_error(ETIMEDOUT, std::generic_category(), plan_.timer_file);
  timers_.emplace(loop_, std::move(*pipe));
  watching_.start(enforce_timers());
}

// Null for a process that has ended, or is none of ours.
const Workers::Worker* Workers::owner_of(pid_t pid) const {
  const auto all = processes();
  for (const auto* process = find_by(all, &ProcessEntry::pid, pid); process != nullptr;
       process = find_by(all, &ProcessEntry::pid, process->parent)) {
    for (const auto& worker : workers_) {
      if (worker.process && !worker.process->status() && worker.process->pid() == process->group) return &worker;
    }
  }
  return nullptr;
}

// The rank may only be waiting for another. So this is a hang, and the signal follows once the stacks have been taken.
Async<> Workers::enforce_timers() {
  while (timers_) {
    const auto timer = co_await timers_->next_expired();
    const auto* worker = stopping_ ? nullptr : owner_of(timer.pid);
    if (worker == nullptr) continue;
    const auto& name = worker->name;
    const auto what = text("the timer '{}' of rank {} on {} expired after {:.1f} s", timer.scope, name.rank, name.host,
                           timer.seconds);
    if (timer.signal == 0) {
      log::warn(what);
      continue;
    }
    expired_.push_back(timer);
    tell_.failure(
        {FailureKind::hang, name.host, name.rank, name.local_rank, timer.pid, exit_status::job_broken, 0, what});
  }
}

void Workers::take_evidence(const message::CollectEvidence& request) {
  // Where all have ended, WorkersGone is the answer.
  if (workers_.empty() || any_running() || !processes().empty()) watching_.start(send_evidence(request));
}

Async<> Workers::send_evidence(message::CollectEvidence request) {
  auto evidence = co_await watch_.take_evidence(watched(), request);
  tell_.answer(std::move(evidence));
}

Async<> Workers::send_stacks(message::Look look) {
  auto ranks = co_await watch_.take_stacks(watched());
  tell_.answer(message::Seen{look.attempt, look.look, std::move(ranks)});
}

Async<> Workers::start_worker(Command command, WorkerName name, WorkerLogs logs) {
  auto& worker = workers_.emplace_back();
  worker.name = name;
  worker.error_file = command.env["TORCHELASTIC_ERROR_FILE"] = logs.error_file;
  if (timers_) command.env[timer_file_variable] = plan_.timer_file;

  std::array<Fd, 2> write_ends;
  for (const auto stream : {Stream::out, Stream::err}) {
    auto& source = logs.streams.at(static_cast<std::size_t>(stream));
    const bool direct = source.to_console && !source.file;
    // With nothing to keep apart, the worker gets the terminal itself, and pdb works.
    if (direct && plan_.alone_on_console && !plan_.watch.measures_progress && ::isatty(descriptor_of(stream)) != 0)
      continue;
    auto pipe = make_output_pipe(direct ? std::optional(stream) : std::nullopt);
    source.from = std::move(pipe.read);
    source.bytes_seen = worker.printed;
    source.tail = stream == Stream::err ? worker.errors : worker.output;
    outputs_[stream].add(std::move(source));
    write_ends.at(static_cast<std::size_t>(stream)) = std::move(pipe.write);
  }
  command.output = write_ends.front().get();
  command.errors = write_ends.back().get();
  if (forks_) {
    auto equipped = command;
    watch_.equip(equipped, name.rank, true);
    const std::function<void(pid_t)> take = [this, &worker](pid_t pid) { adopt(worker, pid); };
    forks_ = co_await preloader_.fork(std::move(equipped), take);
  }
  if (worker.process) co_return;
  watch_.equip(command, name.rank, false);
  adopt(worker, spawn(command));
}

void Workers::adopt(Worker& worker, pid_t pid) {
  worker.process.emplace(reaper_, pid, [this, &worker] {
    const auto status = worker.process ? worker.process->status() : std::nullopt;
    worker.ended_at = Clock::now();
    if (!status || status->succeeded()) return;
    reports_.start(report(worker, *status));
  });
  if (!stopping_) return;
  // It was being forked when the others were told.
  worker.errors_when_stopped = "";
  worker.process->signal_group(SIGKILL);
}

Async<HeldFacts> Workers::look_for_facts(const Worker& worker, ExitEvidence evidence, Catalogue candidates) {
  std::set<Fact> wanted;
  for (const auto& error : candidates) wanted.insert(error.when.begin(), error.when.end());
  const auto& command = plan_.commands.front();
  const int signal = evidence.status.signal;
  const FactQuery query{
      worker.name.host, plan_.watch.world_size, plan_.local_world_size,
      plan_.gpus,       command.argv,           command.env,
      evidence.errors,  oom_kills_before_,      passed_signals_.contains(signal) ? signal_name(signal) : ""};
  HeldFacts facts;
  // Each by itself, since a file system that does not answer should cost only its own.
  for (const auto fact : wanted) {
    const std::function<std::optional<std::string>()> look = [fact, query] { return look_for(fact, query); };
    auto figures = co_await try_blocking(loop_, look, facts_time);
    if (figures) facts[fact] = std::move(*figures);
  }
  co_return facts;
}

Async<> Workers::report(const Worker& worker, ExitStatus status) {
  ExitEvidence evidence;
  evidence.status = status;
  const bool was_stopped = worker.errors_when_stopped.has_value();
  if (!was_stopped) {
    const auto deadline = Clock::now() + evidence_time;
    const auto read = [path = worker.error_file, stem = watch_.stem_of(worker.name.rank)] {
      return std::pair(read_file(path, max_error_file).value_or(""), read_crash(stem));
    };
    const auto recorded = co_await call_blocking(loop_, read, deadline);
    co_await outputs_.drain(Stream::err, deadline);
    co_await outputs_.drain(Stream::out, std::min(deadline, Clock::now() + stdout_time));
    evidence.printed = worker.output->get();
    Crash crash;
    if (recorded) std::tie(evidence.error_json, crash) = *recorded;
    evidence.crash_stack = crash.stack;
    if (status.signal == SIGSEGV && crash.masked_signal != 0) evidence.status.signal = crash.masked_signal;
  }
  evidence.errors = was_stopped ? worker.errors_when_stopped.value_or("") : worker.errors->get();
  const auto candidates = candidates_for(was_stopped ? ExitEvidence{{}, evidence.errors} : evidence, plan_.site_errors);
  evidence.facts = co_await look_for_facts(worker, evidence, candidates);
  auto failure = was_stopped ? explain_stopped(evidence, candidates) : explain_exit(evidence, candidates);
  if (!worker.errors_when_stopped) {
    auto last = co_await watch_.take_last_evidence(watched(worker));
    tell_.answer(std::move(last));
  }
  if (!failure) co_return;
  // A worker without peers lost some connection of its own, unless it took itself to have some.
  if (failure->kind == FailureKind::communication && plan_.watch.world_size == 1 &&
      !contains(failure->output, "init_process_group"))
    failure->kind = FailureKind::error;
  failure->host = worker.name.host;
  failure->rank = worker.name.rank;
  failure->local_rank = worker.name.local_rank;
  failure->pid = worker.process ? worker.process->pid() : 0;
  if (!evidence.error_json.empty()) failure->error_file = worker.error_file;
  tell_.failure(std::move(*failure));
}

bool Workers::any_running() const {
  return std::ranges::any_of(workers_,
                             [](const Worker& worker) { return worker.process && !worker.process->status(); });
}

void Workers::stop(int signal) {
  if (std::exchange(stopping_, true)) return;
  reaper_.changes().notify();
  for (const auto& timer : expired_) {
    if (owner_of(timer.pid) != nullptr) ::kill(timer.pid, timer.signal);
  }
  for (auto& worker : workers_) {
    if (!worker.process) continue;
    if (!worker.process->status()) worker.errors_when_stopped = worker.errors->get();
    worker.process->signal_group(signal);
    // A suspended worker cannot act on the signal.
    worker.process->signal_group(SIGCONT);
  }
  start_grace(plan_.grace, "--shutdown-timeout");
}

void Workers::stop_to_save(int signal, Duration grace) {
  // A stop that has begun must end before the limit too.
  start_grace(grace, "--stop-before");
  if (std::exchange(stopping_, true)) return;
  planned_signal_ = signal;
  reaper_.changes().notify();
  const auto all = processes();
  for (auto& worker : workers_) {
    if (!worker.process || worker.process->status()) continue;
    worker.errors_when_stopped = worker.errors->get();
    const auto handlers = find_handlers(worker.process->pid(), signal, all);
    worker.lacks_handler = handlers.empty();
    for (const auto pid : handlers) ::kill(pid, signal);
    if (worker.lacks_handler) worker.process->signal_group(signal);
    worker.process->signal_group(SIGCONT);
  }
}

void Workers::cut_saving_short(int signal) {
  if (planned_signal_ == 0) return;
  if (signal != planned_signal_) forward(signal);
  start_grace(plan_.grace, "--shutdown-timeout");
}

// It can only get shorter.
void Workers::start_grace(Duration grace, const char* set_by) {
  if (Clock::now() + grace >= grace_end_) return;
  grace_.set(grace_end_ = Clock::now() + grace, [this, grace, set_by] {
    log::warn(
        text("the workers did not stop within {} ({}), and are killed", describe_duration(to_seconds(grace)), set_by));
    kill();
  });
}

void Workers::kill() {
  stop(SIGKILL);
  grace_.cancel();
  grace_end_ = std::min(grace_end_, Clock::now());
  signal_everything(SIGKILL);
  give_up_ = std::min(give_up_, Clock::now() + kill_timeout);
  reaper_.changes().notify();
}

// Every worker has ended. Behind a wrapper script, the process that matters may still be saving a checkpoint, so a
// stop's grace period runs on. Processes that left their worker's group have heard nothing yet.
void Workers::end_leftovers() {
  const auto groups = collect(workers_, [this](const Worker& worker) {
    return worker.process && (planned_signal_ == 0 || worker.lacks_handler) ? worker.process->pid() : 0;
  });
  for (const auto& process : processes()) {
    if (!stopping_ || !has(groups, process.group)) ::kill(process.pid, SIGTERM);
  }
  if (!std::exchange(stopping_, true))
    grace_.set(Clock::now() + std::min(plan_.grace, leftover_grace), [this] { kill(); });
}

void Workers::signal_everything(int signal) {
  for (auto& worker : workers_) {
    if (worker.process) worker.process->signal_group(signal);
  }
  for (const auto& process : processes()) ::kill(process.pid, signal);
}

void Workers::forward(int signal) {
  passed_signals_.insert(signal);
  for (const auto& worker : workers_) {
    if (worker.process) worker.process->signal(signal);
  }
}

}  // namespace gpulaunch
