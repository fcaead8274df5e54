#include "launcher/workers/workers.hpp"

#include <csignal>

#include "launcher/base/ranges.hpp"
#include "launcher/process/tree.hpp"
#include "launcher/workers/post_mortem.hpp"

namespace gpulaunch {
namespace {

// For what workers leave running when they end by themselves.
constexpr Duration leftover_grace = 3s;
// The console or the log directory may be blocked, and the job's end must not wait for them.
constexpr auto evidence_time = 500ms;
constexpr auto log_directory_time = 60s;
constexpr std::size_t max_error_file = 1U << 20U;

std::int64_t count_oom_kills() {
  constexpr std::string_view label = "oom_kill ";
  for (const auto& line : split(read_attribute("/proc/vmstat"), '\n')) {
    if (line.starts_with(label)) return parse_integer(line.substr(label.size())).value_or(0);
  }
  return 0;
}

}  // namespace

Workers::Workers(Loop& loop, Reaper& reaper, Outputs& outputs, Preloader& preloader, std::shared_ptr<LogTree> logs,
                 AttemptPlan plan, std::function<void(Failure)> on_failure,
                 std::function<void(message::Progress)> on_progress)
    : loop_(loop),
      reaper_(reaper),
      outputs_(outputs),
      preloader_(preloader),
      logs_(std::move(logs)),
      plan_(std::move(plan)),
      on_failure_(std::move(on_failure)),
      on_progress_(std::move(on_progress)),
      watch_(loop, plan_.attempt, plan_.master_port),
      reports_(loop),
      watching_(loop),
      grace_(loop),
      oom_kills_before_(count_oom_kills()) {}

Async<> Workers::supervise() {
  const auto open = [logs = logs_, id = plan_.run_id, attempt = plan_.attempt, names = plan_.names] {
    return logs->open_attempt(id, attempt, names);
  };
  auto logs = co_await call_blocking(loop_, open, Clock::now() + log_directory_time);
  if (!logs) {
    log::warn("the log directory does not answer, so all output goes to the console");
    logs.emplace(plan_.names.size());
  }
  if (plan_.watch_parent) co_await watch_.install(*plan_.watch_parent);
  forks_ = co_await preloader_.can_fork(plan_.commands, stopping_);
  for (std::size_t i = 0; i < plan_.names.size() && !stopping_; ++i)
    co_await start_worker(plan_.commands[i], plan_.names[i], std::move((*logs)[i]));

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
  for (auto& worker : workers_) worker.process.reset();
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

std::vector<WatchedWorker> Workers::watched() const {
  return collect(workers_, [](const Worker& worker) {
    return WatchedWorker{worker.name.rank, worker.process && !worker.process->status() ? worker.process->pid() : 0,
                         *worker.printed, fs::path(worker.error_file).parent_path()};
  });
}

Async<> Workers::keep_watch() {
  while (true) {
    co_await pause_for(loop_, 1s);
    auto progress = co_await watch_.look(watched(), outputs_.is_blocked());
    if (any_running()) on_progress_(std::move(progress));
  }
}

void Workers::take_traces(std::function<void(message::Traces)> on_traces) {
  if (any_running()) watching_.start(send_traces(std::move(on_traces)));
}

Async<> Workers::send_traces(std::function<void(message::Traces)> on_traces) {
  auto traces = co_await watch_.take_traces(watched());
  on_traces(std::move(traces));
}

Async<> Workers::start_worker(Command command, WorkerName name, WorkerLogs logs) {
  auto& worker = workers_.emplace_back();
  worker.name = name;
  worker.error_file = command.env["TORCHELASTIC_ERROR_FILE"] = logs.error_file;

  std::array<Fd, 2> write_ends;
  for (const auto stream : {Stream::out, Stream::err}) {
    auto& source = logs.streams.at(static_cast<std::size_t>(stream));
    const bool direct = source.to_console && !source.file;
    // With nothing to keep apart, the worker gets the terminal itself, and pdb works.
    if (direct && plan_.alone_on_console && !plan_.watch_parent && ::isatty(descriptor_of(stream)) != 0) continue;
    auto pipe = make_output_pipe(direct ? std::optional(stream) : std::nullopt);
    source.from = std::move(pipe.read);
    source.bytes_seen = worker.printed;
    if (stream == Stream::err) source.tail = worker.errors;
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
    if (!status || status->succeeded()) return;
    reports_.start(report(worker, *status));
  });
  if (!stopping_) return;
  // It was being forked when the others were told.
  worker.errors_when_stopped = "";
  worker.process->signal_group(SIGKILL);
}

Async<> Workers::report(const Worker& worker, ExitStatus status) {
  ExitEvidence evidence;
  evidence.status = status;
  std::optional<Failure> failure;
  if (worker.errors_when_stopped) {
    evidence.errors = *worker.errors_when_stopped;
    failure = explain_stopped(evidence);
  } else {
    const auto deadline = Clock::now() + evidence_time;
    const auto read = [path = worker.error_file] { return read_file(path, max_error_file).value_or(""); };
    const auto recorded = co_await call_blocking(loop_, read, deadline);
    co_await outputs_.drain(Stream::err, deadline);
    evidence.error_json = recorded.value_or("");
    evidence.errors = worker.errors->get();
    evidence.out_of_memory = count_oom_kills() > oom_kills_before_;
    failure = explain_exit(evidence);
  }
  if (failure) {
    // A worker without peers lost some connection of its own.
    if (failure->kind == FailureKind::communication && plan_.world_size == 1) failure->kind = FailureKind::error;
    failure->host = worker.name.host;
    failure->rank = worker.name.rank;
    failure->local_rank = worker.name.local_rank;
    failure->pid = worker.process ? worker.process->pid() : 0;
    if (!evidence.error_json.empty()) failure->error_file = worker.error_file;
    on_failure_(std::move(*failure));
  }
}

bool Workers::any_running() const {
  return std::ranges::any_of(workers_,
                             [](const Worker& worker) { return worker.process && !worker.process->status(); });
}

void Workers::stop(int signal) {
  if (std::exchange(stopping_, true)) return;
  reaper_.changes().notify();
  for (auto& worker : workers_) {
    if (!worker.process) continue;
    if (!worker.process->status()) worker.errors_when_stopped = worker.errors->get();
    worker.process->signal_group(signal);
    // A suspended worker cannot act on the signal.
    worker.process->signal_group(SIGCONT);
  }
  grace_.set(Clock::now() + plan_.grace, [this] {
    log::warn(
        text("the workers did not stop within {:g} s (--shutdown-timeout), and are killed", to_seconds(plan_.grace)));
    kill();
  });
}

void Workers::kill() {
  stop(SIGKILL);
  grace_.cancel();
  signal_everything(SIGKILL);
  give_up_ = std::min(give_up_, Clock::now() + kill_timeout);
  reaper_.changes().notify();
}

// Every worker has ended. Behind a wrapper script, the process that matters may still be saving a checkpoint, so a
// stop's grace period runs on. Processes that left their worker's group have heard nothing yet.
void Workers::end_leftovers() {
  const auto groups =
      collect(workers_, [](const Worker& worker) { return worker.process ? worker.process->pid() : 0; });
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
  for (const auto& worker : workers_) {
    if (worker.process) worker.process->signal(signal);
  }
}

}  // namespace gpulaunch
