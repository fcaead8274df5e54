#include "launcher/watch/worker_watch.hpp"

#include <sys/wait.h>

#include "launcher/base/log.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/threads.hpp"
#include "launcher/diagnosis/lost_contact.hpp"
#include "launcher/diagnosis/ranks.hpp"
#include "launcher/diagnosis/waits.hpp"
#include "launcher/net/connect.hpp"
#include "launcher/net/socket.hpp"
#include "launcher/process/tree.hpp"

namespace gpulaunch {
namespace {

// Time goes by looks, a second apart, so that a suspension does not count.
constexpr int looks_before_stopped = 5;
constexpr int looks_between_scans = 5;
constexpr int looks_with_scans = 600;
constexpr auto answer_time = 3s;
constexpr auto recent_output = 5s;
// A tenth of one processor, over a scan.
constexpr std::int64_t idle_ticks = 50;
constexpr int most_questions = 50;
constexpr std::size_t most_kinds_of_rank = 32;
constexpr std::size_t most_status_bytes = 6000;

bool is_stopped(pid_t pid) {
  siginfo_t state{};
  return pid != 0 && ::waitid(P_PID, pid, &state, WSTOPPED | WNOHANG | WNOWAIT) == 0 && state.si_pid != 0;
}

// As /proc/PID/fd names them.
std::set<std::string> sockets_connected_to(int port) {
  std::set<std::string> sockets;
  for (const auto* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    for (const auto& line : split(read_file(table).value_or(""), '\n')) {
      const auto fields = split_list(line, ' ');
      if (fields.size() > 9 && fields[2].ends_with(text(":{:04X}", port)) && fields[3] == "01")
        sockets.insert(text("socket:[{}]", fields[9]));
    }
  }
  return sockets;
}

// A worker may be a wrapper script, so its children count.
std::set<pid_t> workers_connected_to(int port) {
  const auto sockets = sockets_connected_to(port);
  std::map<pid_t, pid_t> worker_of;
  std::set<pid_t> connected;
  for (const auto& process : descendants()) {
    const pid_t worker = worker_of[process.pid] =
        process.parent == ::getpid() ? process.pid : worker_of[process.parent];
    const fs::path descriptors = text("/proc/{}/fd", process.pid);
    for (const auto& number : connected.contains(worker) ? Strings() : list_directory(descriptors)) {
      std::error_code ignored;
      if (sockets.contains(fs::read_symlink(descriptors / number, ignored))) connected.insert(worker);
    }
  }
  return connected;
}

std::int64_t processor_ticks(pid_t pid) {
  constexpr std::size_t user_time = 11;
  const auto stat = read_attribute(text("/proc/{}/stat", pid));
  const auto fields = split_list(stat.substr(stat.rfind(')') + 1), ' ');
  if (fields.size() <= user_time + 1) return 0;
  return parse_integer(fields[user_time]).value_or(0) + parse_integer(fields[user_time + 1]).value_or(0);
}

}  // namespace

Async<> WorkerWatch::install() {
  if (plan_.hook_directory.empty()) co_return;
  const std::function<fs::path()> write = [directory = plan_.hook_directory] {
    install_hook(directory);
    return directory;
  };
  plan_.hook_directory = co_await try_blocking(loop_, write, answer_time);
  if (plan_.hook_directory.empty() && plan_.measures_progress)
    log::warn(
        "no temporary directory is writable, so only output counts as progress, and a hang's report has no stacks");
}

std::string WorkerWatch::stem_of(int rank) const {
  return plan_.hook_directory.empty() ? "" : (plan_.hook_directory / std::to_string(rank)).string();
}

void WorkerWatch::equip(Command& command, int rank, bool is_preloaded) {
  const auto directory = plan_.hook_directory.string();
  // PYTHONPATH cannot hold a colon.
  if (directory.empty() || contains(directory, ":")) return;
  auto& env = command.env;
  env["GPULAUNCH_WATCH_ORDER"] = text("{}:{:d}:{}", stack_signal(), plan_.measures_progress, stem_of(rank));
  if (!is_preloaded)
    env["PYTHONPATH"] = value_of(env, "PYTHONPATH").empty() ? directory : text("{}:{}", directory, env["PYTHONPATH"]);
  if (!plan_.measures_progress) return;
  if (!env.contains("TORCH_FR_BUFFER_SIZE") && !env.contains("TORCH_NCCL_TRACE_BUFFER_SIZE"))
    env["TORCH_FR_BUFFER_SIZE"] = "2000";
  if (env.contains("NCCL_RAS_ADDR")) return;
  // NCCL's usual port may be another job's.
  if (nccl_status_port_ == 0) nccl_status_port_ = local_port(bind_socket("127.0.0.1", 0));
  env["NCCL_RAS_ADDR"] = host_and_port("127.0.0.1", nccl_status_port_);
}

// A worker is asked once each time that it falls idle, and its answer is read at the next scan.
Async<> WorkerWatch::look_for_futile_waits(std::vector<WatchedWorker> workers) {
  Strings to_ask;
  std::vector<WatchedWorker> to_read;
  for (const auto& worker : workers) {
    if (worker.pid == 0 || worker.stem.empty()) continue;
    auto& seen = activity_[worker.rank];
    const auto ticks = processor_ticks(worker.pid);
    seen.idle_scans = ticks - std::exchange(seen.processor_ticks, ticks) < idle_ticks ? seen.idle_scans + 1 : 0;
    if (seen.idle_scans == 1 && !seen.has_timed_out && ++seen.questions <= most_questions)
      to_ask.push_back(worker.stem);
    if (seen.idle_scans == 2) to_read.push_back(worker);
  }
  if (to_ask.empty() && to_read.empty()) co_return;
  const std::function<std::string()> ask = [to_ask, to_read, plan = plan_, started = started_] {
    for (const auto& stem : to_ask) ask_hook(stem, Question::waits);
    for (const auto& worker : to_read) {
      auto rank = read_hook(worker, started);
      rank.host = plan.host;
      if (auto warning = describe_futile_wait(rank, plan.world_size); !warning.empty()) return warning;
    }
    return std::string();
  };
  auto warning = co_await try_blocking(loop_, ask, answer_time);
  if (!warning.empty()) futile_wait_ = std::move(warning);
}

// After a timeout, NCCL's watchdog breaks the wait off and aborts the worker. So it is questioned beforehand.
Async<> WorkerWatch::note_output(std::vector<WatchedWorker> workers) {
  std::vector<WatchedWorker> timed_out;
  for (const auto& worker : workers) {
    auto& seen = activity_[worker.rank];
    if (std::exchange(seen.bytes_printed, worker.bytes_printed) == worker.bytes_printed) continue;
    seen.printed_at = Clock::now();
    if (worker.pid != 0 && is_nccl_timeout(worker.errors) && !std::exchange(seen.has_timed_out, true))
      timed_out.push_back(worker);
  }
  if (timed_out.empty()) co_return;
  const std::function<std::vector<RankEvidence>()> question = [timed_out, started = started_] {
    return question_workers(timed_out, true, started, answer_time);
  };
  auto ranks = co_await try_blocking(loop_, question, 2 * answer_time);
  for (auto& rank : ranks) {
    if (!rank.hook.collectives.empty()) activity_[rank.ranks.front()].at_timeout = std::move(rank);
  }
}

RankEvidence WorkerWatch::as_at_its_timeout(RankEvidence now) {
  auto then = now.lost_contact ? activity_[now.ranks.front()].at_timeout.value_or(now) : now;
  then.state = now.state;
  then.lost_contact = now.lost_contact;
  then.host = plan_.host;
  return then;
}

Async<> WorkerWatch::look_for_store_connections(std::vector<WatchedWorker> workers) {
  const std::function<std::set<pid_t>()> scan = [port = plan_.master_port] { return workers_connected_to(port); };
  const auto connected = co_await try_blocking(loop_, scan, answer_time);
  waiting_looks_ = connected.empty() ? 0 : waiting_looks_ + looks_between_scans;
  absent_.clear();
  for (const auto& worker : workers) {
    auto& was_connected = activity_[worker.rank].was_connected;
    was_connected = was_connected || connected.contains(worker.pid);
    if (!was_connected && worker.pid != 0) absent_.push_back(worker.rank);
  }
}

Async<message::Progress> WorkerWatch::look(std::vector<WatchedWorker> workers, bool console_is_blocked) {
  if (++looks_ > looks_with_scans) {
    absent_.clear();
  } else if (looks_ % looks_between_scans == 0) {
    co_await look_for_store_connections(workers);
  }
  if (looks_ % looks_between_scans == 0) co_await look_for_futile_waits(workers);
  co_await note_output(workers);
  const std::function<Strings()> read_counts = [stems = collect(workers, &WatchedWorker::stem)] {
    return collect(stems, [](const std::string& stem) { return read_attribute(stem + ".count"); });
  };
  Strings counts;
  if (plan_.measures_progress && !plan_.hook_directory.empty())
    counts = co_await try_blocking(loop_, read_counts, answer_time);
  counts.resize(workers.size());

  message::Progress progress{plan_.attempt, 0, static_cast<double>(std::max(waiting_looks_ - looks_between_scans, 0)),
                             absent_};
  // A worker that waits for a slow reader does not hang.
  idle_looks_ = console_is_blocked ? 0 : idle_looks_ + 1;
  for (std::size_t place = 0; place < workers.size(); ++place) {
    auto& seen = activity_[workers[place].rank];
    const auto activity = workers[place].bytes_printed + parse_integer(counts[place]).value_or(0);
    if (std::exchange(seen.activity, activity) != activity) idle_looks_ = 0;
    seen.stopped_looks = is_stopped(workers[place].pid) ? seen.stopped_looks + 1 : 0;
    if (seen.stopped_looks >= looks_before_stopped) progress.stopped.push_back(workers[place].rank);
  }
  progress.idle_seconds = idle_looks_;
  progress.futile_wait = futile_wait_;
  co_return progress;
}

Async<std::string> WorkerWatch::ask_nccl() {
  const Strings loopback(1, "127.0.0.1");
  const auto connection = co_await connect_to(loop_, loopback, nccl_status_port_);
  std::string status;
  if (!connection.channel) co_return status;
  connection.channel->close_at(Clock::now() + 2 * answer_time + 1s);
  connection.channel->send("STATUS\n");
  while (status.size() < most_status_bytes) {
    const auto letter = co_await connection.channel->read_exactly(1);
    if (!letter) break;
    status += *letter;
  }
  auto lines = split(status, '\n');
  std::erase_if(lines, [](const std::string& line) { return line.find_first_not_of("= ") == std::string::npos; });
  co_return join(collect(lines, [](const std::string& line) { return "  " + line; }), "\n");
}

Async<message::Evidence> WorkerWatch::take_evidence(std::vector<WatchedWorker> workers,
                                                    message::CollectEvidence request) {
  const auto time = from_seconds(request.seconds);
  const std::function<std::vector<RankEvidence>()> question = [workers, request, started = started_, time] {
    return question_workers(workers, request.with_collectives, started, time / 2);
  };
  auto ranks = co_await try_blocking(loop_, question, time * 3 / 4);
  message::Evidence evidence;
  evidence.attempt = plan_.attempt;
  for (std::size_t place = 0; place < ranks.size(); ++place) {
    auto rank = as_at_its_timeout(std::move(ranks[place]));
    const auto& seen = activity_[workers[place].rank];
    const bool has_just_printed = seen.bytes_printed != workers[place].bytes_printed ||
                                  (seen.bytes_printed > 0 && Clock::now() - seen.printed_at < recent_output);
    // After another rank's timeout, torch prints in one that sleeps, too.
    rank.is_active = rank.is_active || (has_just_printed && !contains(workers[place].errors, "Received a dump signal"));
    // One that has failed sends its own.
    if (rank.state != RankState::failed) add_evidence(evidence.ranks, std::move(rank), most_kinds_of_rank);
  }
  // Any node can answer for the whole job.
  try {
    if (request.with_nccl_status && nccl_status_port_ != 0 && !workers.empty() && workers.front().rank == 0)
      evidence.nccl_status = co_await ask_nccl();
  } catch (const std::system_error& error) {
    evidence.nccl_status = text("  unknown: {}", error.what());
  }
  co_return evidence;
}

Async<message::Evidence> WorkerWatch::take_last_evidence(WatchedWorker worker) {
  const std::function<RankEvidence()> read = [worker, started = started_] { return read_hook(worker, started); };
  auto rank = co_await try_blocking(loop_, read, 200ms);
  message::Evidence evidence;
  evidence.attempt = plan_.attempt;
  evidence.is_asked_for = false;
  add_evidence(evidence.ranks, as_at_its_timeout(std::move(rank)), 1);
  co_return evidence;
}

}  // namespace gpulaunch
