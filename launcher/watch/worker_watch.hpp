#pragma once

#include <sys/types.h>

#include "launcher/base/async.hpp"
#include "launcher/base/files.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/protocol/messages.hpp"

namespace gpulaunch {

struct WatchedWorker {
  int rank = 0;
  pid_t pid = 0;  // 0 once it has ended
  std::uint64_t bytes_printed = 0;
  std::string log_directory;
};

// Looks at one attempt's workers from outside: who is stopped, who has reached the store, and who makes progress.
class WorkerWatch {
 public:
  WorkerWatch(Loop& loop, int attempt, int master_port) : loop_(loop), attempt_(attempt), master_port_(master_port) {}

  // For --hang-timeout: puts a sitecustomize under this directory, which equip then gives to each worker.
  Async<> install(fs::path parent);

  void equip(Command& command, int rank, bool is_preloaded);
  // About once a second.
  Async<message::Progress> look(std::vector<WatchedWorker> workers, bool console_is_blocked);
  Async<message::Traces> take_traces(std::vector<WatchedWorker> workers);

 private:
  struct Activity {
    std::uint64_t activity = 0;
    int stopped_looks = 0;
    bool was_connected = false;
  };

  [[nodiscard]] std::string stem_of(int rank) const;
  Async<> look_for_store_connections(std::vector<WatchedWorker> workers);
  Async<std::string> ask_nccl();

  Loop& loop_;
  int attempt_;
  int master_port_;
  fs::path directory_;
  int nccl_status_port_ = 0;
  std::map<int, Activity> activity_;
  int looks_ = 0;
  int idle_looks_ = 0;
  int waiting_looks_ = 0;
  std::vector<int> absent_;
};

// The main thread's part of faulthandler's output, innermost call last.
Strings main_thread_frames(std::string_view dump);

}  // namespace gpulaunch
