// The agent's side of sitecustomize.py. The two talk through files that start with one stem for each worker.
// Everything here may block on the file system.
#pragma once

#include <sys/types.h>

#include <csignal>

#include "launcher/base/files.hpp"
#include "launcher/base/time.hpp"
#include "launcher/model/evidence.hpp"

namespace gpulaunch {

// Python answers this between two instructions, with every thread's stack.
inline int all_stacks_signal() { return SIGRTMAX - 4; }
// faulthandler answers this from inside any call, with one thread's stack. It takes no GIL, so frames that are changing
// can crash it.
inline int urgent_stack_signal() { return SIGRTMAX - 3; }

struct WatchedWorker {
  int rank = 0;
  pid_t pid = 0;  // 0 once it has ended
  std::string stem;
  std::string log_directory;
  std::string errors;  // the end of its stderr
  std::uint64_t bytes_printed = 0;
  bool has_failed = false;
  double ended_seconds_ago = 0;
};

enum class Question {
  waits,        // what it waits for, without a signal: harmless to a healthy job
  collectives,  // the same, and its flight recorder
  stacks,       // alone
};

// An entry of PyTorch's flight recorder. Its times are nanoseconds since the epoch.
struct HookCall {
  std::int64_t id = -1;  // for a call that only the stack shows
  std::string group;
  std::string backend;
  std::string name;
  std::uint64_t number = 0;
  bool is_point_to_point = false;
  std::uint64_t elements = 0;
  std::int64_t started = 0;
  std::int64_t ended = 0;
  bool blocks = false;  // the main thread is inside torch.distributed
};
GPULAUNCH_JSON(HookCall, id, group, backend, name, number, is_point_to_point, elements, started, ended, blocks)

// What collectives.py has last said.
struct HookProgress {
  pid_t pid = 0;  // 0 without a hook
  std::uint64_t count = 0;
  std::map<std::string, std::uint32_t> groups;  // their sizes
  std::optional<HookCall> pending;              // once the count has stood still
  std::vector<HookCall> calls;                  // Gloo's latest
};
GPULAUNCH_JSON(HookProgress, count, groups, pending, calls)

// What faulthandler wrote.
struct Crash {
  int masked_signal = 0;
  std::string stack;
};

// Empties the directory first.
void install_hook(const fs::path& directory);
// False when no thread is there to answer.
bool ask_hook(const std::string& stem, Question question);
HookProgress read_progress(const std::string& stem);
// What the hook has said so far, of a worker that runs or has ended. `started` is when the attempt did.
RankEvidence read_hook(const WatchedWorker& worker, fs::file_time_type started);
// Asks each worker, and waits until all have answered or that time is up.
std::vector<RankEvidence> question_workers(const std::vector<WatchedWorker>& workers, bool with_collectives,
                                           fs::file_time_type started, Duration time);
// Only their stacks, and nothing is kept.
std::vector<RankEvidence> look_at_workers(const std::vector<WatchedWorker>& workers, Duration time);
// Empty when it did not crash in Python.
Crash read_crash(const std::string& stem);

}  // namespace gpulaunch
