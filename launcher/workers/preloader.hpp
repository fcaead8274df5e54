#pragma once

#include "launcher/model/settings.hpp"
#include "launcher/process/reaper.hpp"

namespace gpulaunch {

// For --preload: an interpreter that imports the modules during the checks, and that workers are forked from.
class Preloader {
 public:
  Preloader(Loop& loop, Reaper& reaper, const WorkerSettings& settings);
  Preloader(const Preloader&) = delete;
  Preloader& operator=(const Preloader&) = delete;
  ~Preloader();

  // Starts it, or starts it again if it has ended or would load differently under this environment.
  void prepare(const std::string& python, const Environment& env);
  // Waits for the imports, until `cancelled` is set and the Reaper notifies. Says why, once, when the answer is no.
  Async<bool> can_fork(std::vector<Command> commands, const bool& cancelled);
  // Hands over a new child of ours, and then lets it run the command. False when the interpreter has failed.
  Async<bool> fork(Command command, std::function<void(pid_t)> adopt);
  void end();

 private:
  struct Interpreter;
  [[nodiscard]] bool is_running() const;
  static Async<> hear(std::shared_ptr<Interpreter> interpreter, Condition& changed);
  bool decline(const std::string& why);

  Loop& loop_;
  Reaper& reaper_;
  const WorkerSettings& settings_;
  std::shared_ptr<Interpreter> interpreter_;
  bool has_declined_ = false;
};

}  // namespace gpulaunch
