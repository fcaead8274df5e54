#pragma once

#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "launcher/agent/outputs.hpp"
#include "launcher/agent/worker_logs.hpp"
#include "launcher/process/reaper.hpp"
#include "launcher/rendezvous/failure.hpp"

namespace gpulaunch {

struct AttemptPlan {
  std::string run_id;
  int attempt = 0;
  std::vector<WorkerName> names;
  std::vector<Command> commands;
  Duration grace{};
  bool alone_on_console = false;
};

// One attempt's workers on this node, with everything that they start.
class Workers {
 public:
  Workers(Loop& loop, Reaper& reaper, Outputs& outputs, std::shared_ptr<LogTree> logs, AttemptPlan plan,
          std::function<void(Failure)> on_failure);

  // Starts them, and returns when no process is left and every failure has been reported.
  Async<> run();
  // The first call sends the signal and starts the grace period; later ones change nothing.
  void stop(int signal);
  void kill();
  // To each worker's own process: its data loaders would die of a signal that it only wants to hear about.
  void forward(int signal);

 private:
  struct Worker {
    WorkerName name;
    std::string error_file;
    std::shared_ptr<Tail> errors = std::make_shared<Tail>();
    std::optional<std::string> errors_when_stopped;
    std::optional<Child> process;
  };

  void start_worker(Command command, const WorkerName& name, WorkerLogs logs);
  Async<> report(const Worker& worker, ExitStatus status);
  [[nodiscard]] bool any_running() const;
  void end_leftovers();
  void signal_everything(int signal);

  Loop& loop_;
  Reaper& reaper_;
  Outputs& outputs_;
  std::shared_ptr<LogTree> logs_;
  AttemptPlan plan_;
  std::function<void(Failure)> on_failure_;

  std::list<Worker> workers_;
  Alarm grace_;
  Instant give_up_ = never;
  std::int64_t oom_kills_before_;
  int reports_pending_ = 0;
  bool stopping_ = false;
};

}  // namespace gpulaunch
