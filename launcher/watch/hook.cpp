#include "launcher/watch/hook.hpp"

#include <fcntl.h>
#include <sys/syscall.h>

#include <thread>

#include "launcher/base/fd.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/diagnosis/post_mortem.hpp"
#include "launcher/process/tree.hpp"
#include "scripts/collectives_py.hpp"
#include "scripts/sitecustomize_py.hpp"
#include "scripts/whereabouts_py.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t largest_answer = 16U << 10U;
constexpr std::size_t largest_dump = 4U << 20U;
constexpr std::size_t most_loaders = 4;
constexpr auto loader_time = 100ms;

// A worker could leave a pipe or a device under any of these names.
std::string read_note(const fs::path& path, std::size_t limit = largest_answer) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) ? read_file(path, limit).value_or("") : "";
}

pid_t python_of(const std::string& stem) {
  return static_cast<pid_t>(parse_integer(trim(read_note(stem + ".pid"))).value_or(0));
}

char state_of(pid_t pid) { return (status_field(pid, "State:") + 'X').front(); }

// Without a handler, as after an exec, the signal would kill it.
bool signal_main_thread(pid_t pid, int signal) {
  return has_handler(pid, signal) && ::syscall(SYS_tgkill, pid, pid, signal) == 0;
}

// The main thread comes last, and ends in one of these.
bool is_whole_dump(std::string_view dump) {
  return dump.ends_with(" in <module>\n") || dump.ends_with(" in _run_module_as_main\n") || dump.ends_with("  ...\n");
}

std::string users_source(const Frames& frames) {
  const auto* frame = users_frame(frames);
  if (frame == nullptr || frame->is_library()) return "";
  const auto lines = split(read_note(frame->file, largest_dump), '\n');
  return frame->line > 0 && frame->line <= std::ssize(lines) ? lines[frame->line - 1] : "";
}

void describe_frames(const Frames& frames, RankEvidence& rank) {
  if (frames.empty()) return;
  const auto source = users_source(frames);
  rank.place = describe_place(frames, source);
  rank.stack = describe_stack(frames, source);
  rank.call = distributed_call(frames);
  const auto script = std::ranges::find_if_not(frames, &Frame::is_library);
  const auto code = script == frames.end() ? "" : read_note(script->file, largest_dump);
  if (code.empty()) return;
  rank.script = fs::path(script->file).filename();
  rank.script_digest = std::hash<std::string>()(code);
}

template <class Condition>
void wait_until(Instant deadline, Condition condition) {
  while (!condition() && Clock::now() < deadline) std::this_thread::sleep_for(2ms);
}

struct Interview {
  const WatchedWorker* worker = nullptr;
  pid_t python = 0;  // behind a wrapper script, not the worker's own process
  std::size_t dump_start = 0;
  bool was_running = false;  // before our signal woke it
  bool owes_stack = false;
  bool owes_answer = false;

  [[nodiscard]] std::string dump() const {
    const auto all = read_note(worker->stem + ".stack", largest_dump);
    return all.substr(std::min(dump_start, all.size()));
  }

  void skip_earlier_dumps() { dump_start += dump().size(); }

  // A signal can end a system call early, so the hook's thread comes first.
  void ask_stack(pid_t pid) {
    owes_stack =
        (pid == python && ask_hook(worker->stem, Question::stacks)) || signal_main_thread(pid, all_stacks_signal());
  }

  // A process that has not answered by then is almost surely in native code, where its frames stand still.
  void insist_at(Instant time, pid_t pid) {
    wait_until(time, [&] { return !can_answer() || !awaits_stack(); });
    if (can_answer() && dump().empty()) owes_stack = signal_main_thread(pid, urgent_stack_signal());
  }

  [[nodiscard]] bool can_be_asked() const { return python != 0 && !path_exists(worker->stem + ".last"); }
  [[nodiscard]] bool can_answer() const {
    return can_be_asked() && !contains("XZTt", std::string(1, state_of(python)));
  }
  [[nodiscard]] bool awaits_stack() const { return owes_stack && !is_whole_dump(dump()); }

  [[nodiscard]] bool is_over() const {
    return !can_answer() || (!awaits_stack() && (!owes_answer || path_exists(worker->stem + ".answer")));
  }
};

// Its forked processes have its handler and its file, so they are asked in turn.
std::string find_loader(Interview& interview, const std::vector<ProcessEntry>& processes, Instant deadline) {
  std::size_t asked = 0;
  for (const auto& process : processes) {
    const auto started = Clock::now();
    if (process.parent != interview.python || ++asked > most_loaders || started + loader_time > deadline) continue;
    interview.skip_earlier_dumps();
    interview.ask_stack(process.pid);
    interview.insist_at(started + loader_time / 2, process.pid);
    wait_until(started + loader_time, [&] { return !interview.awaits_stack(); });
    const auto frames = main_thread_frames(interview.dump());
    const auto is_fetch = [](const Frame& frame) { return frame.file.ends_with("data/_utils/fetch.py"); };
    if (std::ranges::any_of(frames, is_fetch)) return describe_place(frames, users_source(frames));
  }
  return "";
}

Interview begin_interview(const WatchedWorker& worker, const std::vector<ProcessEntry>& processes) {
  Interview interview{&worker};
  const pid_t pid = worker.pid == 0 || worker.stem.empty() ? 0 : python_of(worker.stem);
  if (find_by(processes, &ProcessEntry::pid, pid) == nullptr) return interview;
  interview.python = pid;
  interview.was_running = state_of(pid) == 'R';
  return interview;
}

void describe_process(const Interview& interview, const std::string& dump, RankEvidence& rank) {
  const char state = state_of(interview.python != 0 ? interview.python : interview.worker->pid);
  rank.is_active = interview.python != 0 ? interview.was_running : state == 'R';
  if (state == 'T' || state == 't') rank.state = RankState::stopped;
  if (state == 'D' && dump.empty() && interview.owes_stack) rank.state = RankState::in_kernel;
  if (rank.state == RankState::stopped) {
    rank.stack = "  no stack: its process is stopped";
  } else if (rank.stack.empty()) {
    rank.stack = interview.python != 0 ? "  no stack: it does not answer" : "  no stack: it has no Python hook";
  }
}

RankEvidence conclude(Interview& interview, const std::vector<ProcessEntry>& processes, fs::file_time_type started,
                      Instant deadline) {
  const auto& worker = *interview.worker;
  auto rank = read_hook(worker, started);
  if (worker.pid == 0) return rank;
  const auto dump = interview.dump();
  const auto frames = main_thread_frames(dump);
  if (!rank.lost_contact || rank.place.empty()) describe_frames(frames, rank);
  if (!dump.empty() && !worker.log_directory.empty()) replace_file(worker.log_directory + "/stacks.txt", dump);
  describe_process(interview, dump, rank);
  const auto is_loader = [](const Frame& frame) { return frame.file.ends_with("utils/data/dataloader.py"); };
  if (std::ranges::any_of(frames, is_loader)) rank.loader_place = find_loader(interview, processes, deadline);
  return rank;
}

}  // namespace

void install_hook(const fs::path& directory) {
  fs::remove_all(directory);
  fs::create_directories(directory);
  replace_file(directory / "sitecustomize.py", embedded::sitecustomize_py());
  replace_file(directory / "whereabouts.py", embedded::whereabouts_py());
  replace_file(directory / "collectives.py", embedded::collectives_py());
}

bool ask_hook(const std::string& stem, Question question) {
  const Fd pipe(::open((stem + ".ask").c_str(), O_WRONLY | O_NONBLOCK | O_CLOEXEC | O_NOFOLLOW));
  if (question != Question::stacks) ::unlink((stem + ".answer").c_str());
  return pipe && ::write(pipe.get(), &"wcs"[static_cast<int>(question)], 1) == 1;
}

HookProgress read_progress(const std::string& stem) {
  if (stem.empty()) return {};
  HookProgress progress;
  try {
    progress = parse_json(read_note(stem + ".progress", largest_dump)).get<HookProgress>();
  } catch (const std::exception&) {
    progress = {};
  }
  progress.pid = python_of(stem);
  return progress;
}

RankEvidence read_hook(const WatchedWorker& worker, fs::file_time_type started) {
  RankEvidence rank;
  rank.ranks = {worker.rank};
  rank.ended_seconds_ago = worker.ended_seconds_ago;
  if (worker.pid == 0) rank.state = worker.has_failed ? RankState::failed : RankState::finished;
  if (rank.state == RankState::finished) return rank;
  const auto last = read_last_traceback(worker.errors);
  rank.lost_contact = last.lost_contact;
  rank.timed_out = last.timed_out;
  if (worker.has_failed || last.lost_contact) describe_frames(last.frames, rank);
  if (worker.stem.empty()) return rank;
  if (worker.has_failed && rank.place.empty())
    describe_frames(crashed_frames(read_note(worker.stem + ".stack", largest_dump)), rank);
  rank.collectives_started = static_cast<std::int64_t>(read_progress(worker.stem).count);
  const auto answer =
      Json::parse(read_note(worker.stem + (path_exists(worker.stem + ".last") ? ".last" : ".answer")), nullptr, false);
  try {
    rank.hook = answer.get<HookAnswer>();
  } catch (const std::exception&) {
    return rank;
  }
  std::error_code error;
  const auto written = fs::last_write_time(rank.hook.lock_file, error);
  if (!error && written < started)
    rank.stale_lock_seconds = std::chrono::duration<double>(fs::file_time_type::clock::now() - written).count();
  return rank;
}

std::vector<RankEvidence> question_workers(const std::vector<WatchedWorker>& workers, bool with_collectives,
                                           fs::file_time_type started, Duration time) {
  const auto deadline = Clock::now() + time;
  const auto processes = descendants();
  auto interviews = collect(workers, [&](const WatchedWorker& worker) {
    auto interview = begin_interview(worker, processes);
    if (!interview.can_be_asked()) return interview;
    interview.skip_earlier_dumps();
    // Only the urgent signal shows whether it comes out of the kernel again.
    if (state_of(interview.python) != 'D') interview.ask_stack(interview.python);
    interview.owes_answer = with_collectives && ask_hook(worker.stem, Question::collectives);
    return interview;
  });
  for (auto& interview : interviews) interview.insist_at(deadline - time / 2, interview.python);
  for (const auto& interview : interviews) wait_until(deadline, [&] { return interview.is_over(); });
  std::vector<RankEvidence> ranks;
  ranks.reserve(interviews.size());
  for (auto& interview : interviews) ranks.push_back(conclude(interview, processes, started, deadline));
  return ranks;
}

std::vector<RankEvidence> look_at_workers(const std::vector<WatchedWorker>& workers, Duration time) {
  const auto started = Clock::now();
  const auto processes = descendants();
  auto interviews = collect(workers, [&](const WatchedWorker& worker) {
    auto interview = begin_interview(worker, processes);
    if (!interview.can_be_asked()) return interview;
    // A live view asks for hours.
    std::error_code ignored;
    if (interview.dump().size() > largest_dump / 4) fs::resize_file(worker.stem + ".stack", 0, ignored);
    interview.skip_earlier_dumps();
    interview.ask_stack(interview.python);
    return interview;
  });
  for (auto& interview : interviews) interview.insist_at(started + time / 2, interview.python);
  return collect(interviews, [&](const Interview& interview) {
    wait_until(started + time, [&] { return interview.is_over(); });
    const auto& worker = *interview.worker;
    RankEvidence rank{.ranks = {worker.rank}};
    if (worker.pid == 0) {
      rank.state = worker.has_failed ? RankState::failed : RankState::finished;
      return rank;
    }
    const auto dump = interview.owes_stack ? interview.dump() : "";
    describe_frames(main_thread_frames(dump), rank);
    describe_process(interview, dump, rank);
    return rank;
  });
}

Crash read_crash(const std::string& stem) {
  if (stem.empty()) return {};
  const auto dump = read_note(stem + ".stack", largest_dump);
  const auto frames = crashed_frames(dump);
  return {masked_signal(dump), describe_stack(frames, users_source(frames))};
}

}  // namespace gpulaunch
