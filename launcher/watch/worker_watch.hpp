#pragma once

#include "launcher/base/async.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/protocol/messages.hpp"
#include "launcher/watch/hook.hpp"

namespace gpulaunch {

struct WatchPlan {
  fs::path hook_directory;         // empty for no hook
  bool measures_progress = false;  // for --hang-timeout
  int attempt = 0;
  int master_port = 0;
  int world_size = 1;
  std::string host;
};

// Looks at one attempt's workers: who is stopped, who has reached the store, who makes progress, and where each is.
class WorkerWatch {
 public:
  WorkerWatch(Loop& loop, WatchPlan plan) : loop_(loop), plan_(std::move(plan)) {}

  // Writes the hook, which equip then gives to each worker.
  Async<> install();
  void equip(Command& command, int rank, bool is_preloaded);
  // Empty without the hook.
  [[nodiscard]] std::string stem_of(int rank) const;

  // About once a second.
  Async<message::Progress> look(std::vector<WatchedWorker> workers, bool console_is_blocked);
  Async<message::Evidence> take_evidence(std::vector<WatchedWorker> workers, message::CollectEvidence request);
  // Of one that has failed.
  Async<message::Evidence> take_last_evidence(WatchedWorker worker);

 private:
  struct Activity {
    std::uint64_t activity = 0;
    std::uint64_t bytes_printed = 0;
    Instant printed_at;
    std::int64_t processor_ticks = 0;
    int idle_scans = 0;
    int questions = 0;
    int stopped_looks = 0;
    bool was_connected = false;
    bool has_timed_out = false;
    std::optional<RankEvidence> at_timeout;
  };

  Async<> look_for_store_connections(std::vector<WatchedWorker> workers);
  Async<> look_for_futile_waits(std::vector<WatchedWorker> workers);
  Async<> note_output(std::vector<WatchedWorker> workers);
  RankEvidence as_at_its_timeout(RankEvidence now);
  Async<std::string> ask_nccl();

  Loop& loop_;
  WatchPlan plan_;
  fs::file_time_type started_ = fs::file_time_type::clock::now();
  int nccl_status_port_ = 0;
  std::map<int, Activity> activity_;
  int looks_ = 0;
  int idle_looks_ = 0;
  int waiting_looks_ = 0;
  std::vector<int> absent_;
  std::string futile_wait_;
};

}  // namespace gpulaunch
