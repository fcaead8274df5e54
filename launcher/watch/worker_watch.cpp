#include "launcher/watch/worker_watch.hpp"

#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "launcher/base/log.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/threads.hpp"
#include "launcher/net/connect.hpp"
#include "launcher/net/socket.hpp"
#include "launcher/process/tree.hpp"
#include "scripts/sitecustomize_py.hpp"

namespace gpulaunch {
namespace {

// Time goes by looks, a second apart, so that a suspension does not count.
constexpr int looks_before_stopped = 5;
constexpr int looks_between_scans = 5;
constexpr int looks_with_scans = 600;
constexpr auto answer_time = 3s;
constexpr std::size_t most_frames = 16;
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

// With the source of the innermost line that is the user's own.
std::string describe_stack(std::string_view dump) {
  auto frames = main_thread_frames(dump);
  frames.erase(frames.begin(), frames.end() - static_cast<std::ptrdiff_t>(std::min(frames.size(), most_frames)));
  for (auto place = frames.size(); place-- > 0;) {
    const auto parts = split(frames[place], '"');
    if (parts.size() != 3 || contains(parts[1], "/lib/python")) continue;
    const auto words = split_list(parts[2], ' ');
    const std::size_t number = words.size() > 2 ? parse_integer(words[2]).value_or(0) : 0;
    const auto source = split(read_file(parts[1]).value_or(""), '\n');
    if (number == 0 || number > source.size()) continue;
    frames[place] += text("\n    {}", trim(source[number - 1]).substr(0, 200));
    break;
  }
  return join(frames, "\n");
}

std::vector<message::RankTrace> collect_traces(const std::vector<WatchedWorker>& workers, const Strings& stems) {
  const auto ours = descendants();
  Strings awaited;
  for (const auto& stem : stems) {
    const auto pid = static_cast<pid_t>(parse_integer(read_attribute(stem + ".pid")).value_or(0));
    if (find_by(ours, &ProcessEntry::pid, pid) == nullptr) continue;
    ::kill(pid, SIGRTMAX - 3);
    replace_file(stem + ".asked", "");
    awaited.push_back(stem + ".last");
  }
  // A worker that holds the GIL never writes this file.
  for (const auto deadline = Clock::now() + answer_time;
       Clock::now() < deadline && !std::ranges::all_of(awaited, path_exists);)
    std::this_thread::sleep_for(50ms);
  std::vector<message::RankTrace> traces;
  for (std::size_t place = 0; place < workers.size(); ++place) {
    const auto& stem = stems[place];
    const auto& worker = workers[place];
    const auto dump = read_file(stem + ".stack").value_or("");
    auto stack = describe_stack(dump);
    if (stack.empty())
      stack = path_exists(stem + ".pid") ? "  no stack: it does not answer"
                                         : "  no stack: it is not a Python that reads PYTHONPATH";
    if (is_stopped(worker.pid)) stack = "  no stack: its process is stopped";
    if (worker.pid == 0) stack = "  it has ended";
    traces.push_back({worker.rank, stack, parse_integer(read_attribute(stem + ".count")).value_or(0),
                      read_attribute(stem + ".last")});
    if (!dump.empty() && !worker.log_directory.empty()) replace_file(worker.log_directory + "/stacks.txt", dump);
  }
  return traces;
}

// Work on files, whose failure or delay only costs its result.
template <class Result>
Async<Result> try_blocking(Loop& loop, std::function<Result()> work, Duration timeout) {
  try {
    const auto result = co_await call_blocking(loop, work, Clock::now() + timeout);
    co_return result.value_or(Result());
  } catch (const std::system_error&) {
    co_return Result();
  }
}

}  // namespace

Strings main_thread_frames(std::string_view dump) {
  Strings frames;
  // It is the last thread listed.
  for (const auto& line : split(dump, '\n')) {
    if (contains(line, "(most recent call first)")) frames.clear();
    if (line.starts_with("  File ")) frames.push_back(line);
  }
  const auto is_ours = [](const std::string& frame) { return contains(frame, "gpulaunch_preload"); };
  frames.erase(std::ranges::find_if(frames, is_ours), frames.end());
  return reversed(frames);
}

Async<> WorkerWatch::install(fs::path parent) {
  const std::function<fs::path()> write = [parent] {
    auto own = parent / "watch";
    fs::create_directories(own);
    replace_file(own / "sitecustomize.py", embedded::sitecustomize_py());
    return own;
  };
  if (!parent.empty()) directory_ = co_await try_blocking(loop_, write, answer_time);
  if (directory_.empty())
    log::warn(
        "no temporary directory is writable, so only output counts as progress, and a hang's report has no stacks");
}

std::string WorkerWatch::stem_of(int rank) const { return directory_ / text("{}-{}", attempt_, rank); }

void WorkerWatch::equip(Command& command, int rank, bool is_preloaded) {
  if (directory_.empty()) return;
  auto& env = command.env;
  env["GPULAUNCH_WATCH"] = stem_of(rank);
  if (!is_preloaded)
    env["PYTHONPATH"] = value_of(env, "PYTHONPATH").empty() ? directory_.string()
                                                            : text("{}:{}", directory_.string(), env["PYTHONPATH"]);
  if (!env.contains("TORCH_FR_BUFFER_SIZE") && !env.contains("TORCH_NCCL_TRACE_BUFFER_SIZE"))
    env["TORCH_FR_BUFFER_SIZE"] = "2000";
  if (env.contains("NCCL_RAS_ADDR")) return;
  // NCCL's usual port may be another job's.
  if (nccl_status_port_ == 0) nccl_status_port_ = local_port(bind_socket("127.0.0.1", 0));
  env["NCCL_RAS_ADDR"] = host_and_port("127.0.0.1", nccl_status_port_);
}

Async<> WorkerWatch::look_for_store_connections(std::vector<WatchedWorker> workers) {
  const std::function<std::set<pid_t>()> scan = [port = master_port_] { return workers_connected_to(port); };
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
  const std::function<Strings()> read_counts =
      [stems = collect(workers, [this](const WatchedWorker& worker) { return stem_of(worker.rank); })] {
        return collect(stems, [](const std::string& stem) { return read_attribute(stem + ".count"); });
      };
  Strings counts;
  if (!directory_.empty()) counts = co_await try_blocking(loop_, read_counts, answer_time);
  counts.resize(workers.size());

  message::Progress progress{attempt_, 0, static_cast<double>(std::max(waiting_looks_ - looks_between_scans, 0)),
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

Async<message::Traces> WorkerWatch::take_traces(std::vector<WatchedWorker> workers) {
  message::Traces traces;
  traces.attempt = attempt_;
  const std::function<std::vector<message::RankTrace>()> gather =
      [workers, stems = collect(workers, [this](const WatchedWorker& worker) { return stem_of(worker.rank); })] {
        return collect_traces(workers, stems);
      };
  traces.ranks = co_await try_blocking(loop_, gather, 2 * answer_time);
  // Any node can answer for the whole job.
  try {
    if (nccl_status_port_ != 0 && workers.front().rank == 0) traces.nccl_status = co_await ask_nccl();
  } catch (const std::system_error& error) {
    traces.nccl_status = text("  unknown: {}", error.what());
  }
  co_return traces;
}

}  // namespace gpulaunch
