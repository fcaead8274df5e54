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
constexpr auto stacks_time = 2s;
constexpr auto recent_output = 5s;
// A tenth of one processor, over a scan.
constexpr double idle_cpu_seconds = 0.5;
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

// For torch's flight recorder. Empty leaves it as it is.
std::string recorder_size(const WatchPlan& plan, const Environment& env) {
  if (env.contains("TORCH_FR_BUFFER_SIZE") || env.contains("TORCH_NCCL_TRACE_BUFFER_SIZE")) return "";
  // Gloo's times are read from the recorder each second, and a reading takes as long as the recorder is large.
  if (!plan.has_gpus && plan.world_size > 1) return "512";
  // Before 2.6 or so, torch keeps none by itself.
  return plan.measures_progress ? "2000" : "";
}

std::string describe_withdrawal(profiler::Withdrawal why) {
  switch (why) {
    case profiler::Withdrawal::other_nccl:
      return "the script loaded another NCCL than the launch had tried; --watch full records anyway";
    case profiler::Withdrawal::communicators:
      return "/dev/shm has no room to time so many communicators";
    case profiler::Withdrawal::cuda_graph:
      return "it would add host callbacks to a CUDA graph within one node; --watch full records anyway";
    case profiler::Withdrawal::none:
      break;
  }
  return "";
}

}  // namespace

Async<> WorkerWatch::install(std::vector<int> ranks) {
  if (plan_.level == WatchLevel::off) co_return;
  const std::function<std::optional<Rings>()> write = [plan = plan_, ranks] {
    install_hook(plan.directory);
    Rings rings;
    for (const int rank : plan.profiler.library.empty() ? std::vector<int>() : ranks) {
      rings[rank] = std::make_shared<SharedRing>(plan.directory / text("{}.ring", rank), plan.profiler,
                                                 plan.level == WatchLevel::full);
    }
    return std::optional(rings);
  };
  std::optional<Rings> rings;
  if (!plan_.directory.empty() && (plan_.takes_hook || !plan_.profiler.library.empty()))
    rings = co_await try_blocking(loop_, write, answer_time);
  rings_ = rings.value_or(Rings());
  if (!rings && plan_.takes_hook && plan_.measures_progress)
    log::warn(
        "no temporary directory is writable, so only output counts as progress, and a hang's report has no stacks");
  plan_.takes_hook = plan_.takes_hook && rings;
  for (const int rank : ranks)
    trackers_->by_rank.try_emplace(rank, rings_.contains(rank) ? rings_[rank] : nullptr, plan_.gpu_rivals);
}

std::string WorkerWatch::stem_of(int rank) const {
  return plan_.takes_hook ? (plan_.directory / std::to_string(rank)).string() : "";
}

void WorkerWatch::equip(Command& command, int rank, bool is_preloaded) {
  auto& env = command.env;
  if (rings_.contains(rank)) env.insert(rings_[rank]->variables().begin(), rings_[rank]->variables().end());
  const auto directory = plan_.directory.string();
  // PYTHONPATH cannot hold a colon.
  if (!plan_.takes_hook || contains(directory, ":")) return;
  const auto entries = recorder_size(plan_, env);
  env["GPULAUNCH_WATCH_ORDER"] =
      text("{},{}:{}:{}", all_stacks_signal(), urgent_stack_signal(), entries, stem_of(rank));
  if (plan_.measures_progress && !entries.empty()) env["TORCH_FR_BUFFER_SIZE"] = entries;
  if (!is_preloaded)
    env["PYTHONPATH"] = value_of(env, "PYTHONPATH").empty() ? directory : text("{}:{}", directory, env["PYTHONPATH"]);
  if (!plan_.measures_progress || env.contains("NCCL_RAS_ADDR")) return;
  // NCCL's usual port may be another job's.
  if (nccl_status_port_ == 0) nccl_status_port_ = local_port(bind_socket("127.0.0.1", 0));
  env["NCCL_RAS_ADDR"] = host_and_port("127.0.0.1", nccl_status_port_);
}

std::string WorkerWatch::why_no_profiler() const {
  for (const auto& [rank, ring] : rings_) {
    if (auto why = describe_withdrawal(ring->withdrawal()); !why.empty()) return why;
    if (ring->has_wrong_times()) {
      return "NCCL mistimes a process group that is used both in a CUDA graph and outside it; "
             "give the graph a group of its own";
    }
  }
  if (!plan_.has_gpus || plan_.world_size == 1 || plan_.level == WatchLevel::off || !rings_.empty()) return "";
  return plan_.profiler.library.empty() ? plan_.profiler.obstacle : "its shared memory could not be made";
}

Async<std::vector<RankSummary>> WorkerWatch::sum_up(std::vector<WatchedWorker> workers) {
  if (plan_.level == WatchLevel::off || trackers_->are_busy) co_return std::vector<RankSummary>();
  const std::function<std::vector<RankSummary>()> look = [workers, trackers = trackers_] {
    if (trackers->are_busy.exchange(true)) return std::vector<RankSummary>();
    const OnExit release([&] { trackers->are_busy = false; });
    return collect(workers,
                   [&](const WatchedWorker& worker) { return trackers->by_rank.at(worker.rank).look(worker); });
  };
  co_return co_await try_blocking(loop_, look, answer_time);
}

// A worker is asked once each time that it falls idle, and its answer is read at the next scan.
Async<> WorkerWatch::look_for_futile_waits(std::vector<WatchedWorker> workers) {
  Strings to_ask;
  std::vector<WatchedWorker> to_read;
  for (const auto& worker : workers) {
    if (worker.pid == 0 || worker.stem.empty()) continue;
    auto& seen = activity_[worker.rank];
    const double ran = read_usage(worker.pid).running_seconds;
    seen.idle_scans = ran - std::exchange(seen.running_seconds, ran) < idle_cpu_seconds ? seen.idle_scans + 1 : 0;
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
// True when any has printed.
Async<bool> WorkerWatch::note_output(std::vector<WatchedWorker> workers) {
  bool has_printed = false;
  std::vector<WatchedWorker> timed_out;
  for (const auto& worker : workers) {
    auto& seen = activity_[worker.rank];
    if (std::exchange(seen.bytes_printed, worker.bytes_printed) == worker.bytes_printed) continue;
    seen.printed_at = Clock::now();
    has_printed = true;
    if (worker.pid != 0 && is_nccl_timeout(worker.errors) && !std::exchange(seen.has_timed_out, true))
      timed_out.push_back(worker);
  }
  if (timed_out.empty()) co_return has_printed;
  const std::function<std::vector<RankEvidence>()> question = [timed_out, started = started_] {
    return question_workers(timed_out, true, started, answer_time);
  };
  auto ranks = co_await try_blocking(loop_, question, 2 * answer_time);
  for (auto& rank : ranks) {
    if (!rank.hook.collectives.empty()) activity_[rank.ranks.front()].at_timeout = std::move(rank);
  }
  co_return has_printed;
}

RankEvidence WorkerWatch::as_at_its_timeout(RankEvidence now) {
  auto then = now.lost_contact ? activity_[now.ranks.front()].at_timeout.value_or(now) : now;
  then.state = now.state;
  then.lost_contact = now.lost_contact;
  then.timed_out = now.timed_out;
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
  const bool has_printed = co_await note_output(workers);
  auto summaries = co_await sum_up(workers);
  const bool has_moved = find_by(summaries, &RankSummary::still_seconds, 0U) != nullptr;

  message::Progress progress{plan_.attempt, 0, static_cast<double>(std::max(waiting_looks_ - looks_between_scans, 0)),
                             absent_};
  // A worker that waits for a slow reader does not hang.
  still_looks_ = console_is_blocked || has_moved ? 0 : still_looks_ + 1;
  idle_looks_ = has_printed ? 0 : std::min(idle_looks_ + 1, still_looks_);
  for (const auto& worker : workers) {
    auto& seen = activity_[worker.rank];
    seen.stopped_looks = is_stopped(worker.pid) ? seen.stopped_looks + 1 : 0;
    if (seen.stopped_looks >= looks_before_stopped) progress.stopped.push_back(worker.rank);
  }
  progress.still_seconds = still_looks_;
  progress.why_no_profiler = why_no_profiler();
  progress.ranks = std::move(summaries);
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

Async<std::vector<RankEvidence>> WorkerWatch::take_stacks(std::vector<WatchedWorker> workers) {
  const std::function<std::vector<RankEvidence>()> look = [workers] { return look_at_workers(workers, stacks_time); };
  auto ranks = co_await try_blocking(loop_, look, answer_time);
  std::vector<RankEvidence> alike;
  for (auto& rank : ranks) {
    rank.host = plan_.host;
    add_evidence(alike, std::move(rank), most_kinds_of_rank);
  }
  co_return alike;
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
