#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "launcher/diagnosis/post_mortem.hpp"
#include "launcher/process/outputs.hpp"
#include "launcher/process/reaper.hpp"
#include "launcher/process/tree.hpp"
#include "launcher/watch/worker_watch.hpp"
#include "launcher/workers/file_timers.hpp"
#include "launcher/workers/preloader.hpp"
#include "launcher/workers/worker_logs.hpp"

namespace gpulaunch {

struct AttemptPlan {
  std::string run_id;
  int attempt = 0;
  bool is_last = false;  // as far as can be told
  std::vector<WorkerName> names;
  std::vector<Command> commands;
  Duration grace{};
  bool alone_on_console = false;
  int gpus = 0;
  int local_world_size = 1;
  WatchPlan watch;
  Catalogue site_errors;
  fs::path timer_file;  // empty to serve none
};

// What the workers tell the job.
struct WorkerReports {
  std::function<void(Failure)> failure;
  std::function<void(message::Progress)> progress;
  std::function<void(message::ToServer)> answer;
};

// One attempt's workers on this node, with everything that they start.
class Workers {
 public:
  Workers(Loop& loop, Reaper& reaper, Outputs& outputs, Preloader& preloader, std::shared_ptr<LogTree> logs,
          AttemptPlan plan, WorkerReports tell);

  // Starts them. However it ends, no process is left by then, and every failure has been reported.
  Async<> run() { return with_cleanup(supervise(), clear_up()); }
  // The first call sends the signal and starts the grace period; later ones change nothing.
  void stop(int signal);
  // The same for a planned stop. The signal goes only to those who handle it, as a data loader would die of it.
  void stop_to_save(int signal, Duration grace);
  // Gives workers that are saving no more than the usual grace.
  void cut_saving_short(int signal);
  // After a planned stop, for each worker that had started.
  [[nodiscard]] std::vector<StopEnd> stop_ends() const { return stop_ends_; }
  void kill();
  // To each worker's own process: its data loaders would die of a signal that it only wants to hear about.
  void forward(int signal);
  void signal_everything(int signal);
  void take_evidence(const message::CollectEvidence& request);
  void take_stacks(const message::Look& look) { watching_.start(send_stacks(look)); }

 private:
  struct Worker {
    WorkerName name;
    std::string error_file;
    std::shared_ptr<Tail> output = std::make_shared<Tail>();
    std::shared_ptr<Tail> errors = std::make_shared<Tail>();
    std::shared_ptr<std::atomic<std::uint64_t>> printed = std::make_shared<std::atomic<std::uint64_t>>();
    std::optional<std::string> errors_when_stopped;
    std::optional<Child> process;
    Instant ended_at;
    bool lacks_handler = false;  // for a planned stop, which its whole group then got
  };

  Async<> supervise();
  Async<> clear_up();
  Async<> start_worker(Command command, WorkerName name, WorkerLogs logs);
  void adopt(Worker& worker, pid_t pid);
  // The workers, their descendants, and every orphan.
  [[nodiscard]] std::vector<ProcessEntry> processes() const;
  Async<> report(const Worker& worker, ExitStatus status);
  Async<HeldFacts> look_for_facts(const Worker& worker, ExitEvidence evidence, Catalogue candidates);
  [[nodiscard]] bool any_running() const;
  void start_grace(Duration grace, const char* set_by);
  void end_leftovers();
  [[nodiscard]] WatchedWorker watched(const Worker& worker) const;
  [[nodiscard]] std::vector<WatchedWorker> watched() const;
  Async<> keep_watch();
  Async<> serve_timers();
  Async<> enforce_timers();
  [[nodiscard]] const Worker* owner_of(pid_t pid) const;
  Async<> send_stacks(message::Look look);
  Async<> send_evidence(message::CollectEvidence request);

  Loop& loop_;
  Reaper& reaper_;
  Outputs& outputs_;
  Preloader& preloader_;
  std::shared_ptr<LogTree> logs_;
  AttemptPlan plan_;
  WorkerReports tell_;
  WorkerWatch watch_;

  std::list<Worker> workers_;
  std::optional<FileTimers> timers_;
  std::vector<FileTimer> expired_;
  Scope reports_;
  Scope watching_;
  Alarm grace_;
  Instant grace_end_ = never;
  Instant give_up_ = never;
  int planned_signal_ = 0;
  std::vector<StopEnd> stop_ends_;
  std::int64_t oom_kills_before_;
  std::set<int> passed_signals_;
  bool stopping_ = false;
  bool forks_ = false;
};

}  // namespace gpulaunch
