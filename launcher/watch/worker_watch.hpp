#pragma once

#include "launcher/base/async.hpp"
#include "launcher/model/settings.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/protocol/messages.hpp"
#include "launcher/watch/rank_tracker.hpp"

namespace gpulaunch {

struct WatchPlan {
  WatchLevel level = WatchLevel::off;
  fs::path directory;  // empty when none can be made
  bool takes_hook = false;
  ProfilerTrial profiler;
  bool has_gpus = false;
  int gpu_rivals = 0;              // of each worker: the other ranks on its GPU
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

  // Writes the hook and makes the rings, which equip then gives to each worker.
  Async<> install(std::vector<int> ranks);
  void equip(Command& command, int rank, bool is_preloaded);
  // Empty without the hook.
  [[nodiscard]] std::string stem_of(int rank) const;

  // About once a second.
  Async<message::Progress> look(std::vector<WatchedWorker> workers, bool console_is_blocked);
  Async<message::Evidence> take_evidence(std::vector<WatchedWorker> workers, message::CollectEvidence request);
  Async<std::vector<RankEvidence>> take_stacks(std::vector<WatchedWorker> workers);
  // Of one that has failed.
  Async<message::Evidence> take_last_evidence(WatchedWorker worker);

 private:
  struct Activity {
    std::uint64_t bytes_printed = 0;
    Instant printed_at;
    double running_seconds = 0;
    int idle_scans = 0;
    int questions = 0;
    int stopped_looks = 0;
    bool was_connected = false;
    bool has_timed_out = false;
    std::optional<RankEvidence> at_timeout;
  };

  using Rings = std::map<int, std::shared_ptr<SharedRing>>;
  // A look that hangs in the file system keeps them busy, and no other starts.
  struct Trackers {
    std::atomic<bool> are_busy = false;
    std::map<int, RankTracker> by_rank;
  };

  Async<std::vector<RankSummary>> sum_up(std::vector<WatchedWorker> workers);
  [[nodiscard]] std::string why_no_profiler() const;
  Async<> look_for_store_connections(std::vector<WatchedWorker> workers);
  Async<> look_for_futile_waits(std::vector<WatchedWorker> workers);
  Async<bool> note_output(std::vector<WatchedWorker> workers);
  RankEvidence as_at_its_timeout(RankEvidence now);
  Async<std::string> ask_nccl();

  Loop& loop_;
  WatchPlan plan_;
  fs::file_time_type started_ = fs::file_time_type::clock::now();
  int nccl_status_port_ = 0;
  std::map<int, Activity> activity_;
  Rings rings_;
  std::shared_ptr<Trackers> trackers_ = std::make_shared<Trackers>();
  int looks_ = 0;
  int still_looks_ = 0;
  int idle_looks_ = 0;
  int waiting_looks_ = 0;
  std::vector<int> absent_;
  std::string futile_wait_;
};

}  // namespace gpulaunch
