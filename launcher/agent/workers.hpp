#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "launcher/agent/outputs.hpp"
#include "launcher/agent/preloader.hpp"
#include "launcher/agent/worker_logs.hpp"
#include "launcher/process/reaper.hpp"
#include "launcher/process/tree.hpp"
#include "launcher/watch/worker_watch.hpp"

namespace gpulaunch {

struct AttemptPlan {
  std::string run_id;
  int attempt = 0;
  std::vector<WorkerName> names;
  std::vector<Command> commands;
  Duration grace{};
  bool alone_on_console = false;
  int world_size = 1;
  int master_port = 0;
  std::optional<fs::path> watch_parent;  // a private directory, under --hang-timeout
};

// One attempt's workers on this node, with everything that they start.
class Workers : public std::enable_shared_from_this<Workers> {
 public:
  Workers(Loop& loop, Reaper& reaper, Outputs& outputs, Preloader& preloader, std::shared_ptr<LogTree> logs,
          AttemptPlan plan, std::function<void(Failure)> on_failure, std::function<void(message::Vitals)> on_vitals);

  // Starts them, and returns when no process is left and every failure has been reported.
  Async<> run();
  // The first call sends the signal and starts the grace period; later ones change nothing.
  void stop(int signal);
  void kill();
  // To each worker's own process: its data loaders would die of a signal that it only wants to hear about.
  void forward(int signal);
  void signal_everything(int signal);
  Async<message::Traces> examine() { return watch_.examine(watched()); }

 private:
  struct Worker {
    WorkerName name;
    std::string error_file;
    std::shared_ptr<Tail> errors = std::make_shared<Tail>();
    std::shared_ptr<std::atomic<std::uint64_t>> printed = std::make_shared<std::atomic<std::uint64_t>>();
    std::optional<std::string> errors_when_stopped;
    std::optional<Child> process;
  };

  Async<> start_worker(Command command, WorkerName name, WorkerLogs logs);
  void adopt(Worker& worker, pid_t pid);
  // All of ours but the preloader.
  [[nodiscard]] std::vector<ProcessEntry> processes() const { return descendants({preloader_.pid()}); }
  Async<> report(const Worker& worker, ExitStatus status);
  [[nodiscard]] bool any_running() const;
  void end_leftovers();
  [[nodiscard]] std::vector<WatchedWorker> watched() const;
  static Async<> keep_watch(std::shared_ptr<Workers> self);

  Loop& loop_;
  Reaper& reaper_;
  Outputs& outputs_;
  Preloader& preloader_;
  std::shared_ptr<LogTree> logs_;
  AttemptPlan plan_;
  std::function<void(Failure)> on_failure_;
  std::function<void(message::Vitals)> on_vitals_;
  WorkerWatch watch_;

  std::list<Worker> workers_;
  Alarm grace_;
  Instant give_up_ = never;
  std::int64_t oom_kills_before_;
  int reports_pending_ = 0;
  bool stopping_ = false;

  bool forks_ = false;
};

}  // namespace gpulaunch
