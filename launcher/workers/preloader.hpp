#pragma once

#include "launcher/model/settings.hpp"
#include "launcher/process/reaper.hpp"

namespace gpulaunch {

// An interpreter that imports modules during the checks, and that workers are forked from.
class Preloader {
 public:
  Preloader(Loop& loop, Reaper& reaper, const WorkerSettings& settings, const CheckSettings& checks,
            const OutputSettings& output);
  Preloader(const Preloader&) = delete;
  Preloader& operator=(const Preloader&) = delete;
  ~Preloader();

  // Starts it, or starts it again if it would load differently under this environment.
  void prepare(const std::string& python, const Environment& env);
  // Waits for the imports, until `cancelled` is set and the Reaper notifies. Says why when the answer is no.
  Async<bool> can_fork(std::vector<Command> commands, const bool& cancelled);
  // Hands over a new child of ours, and then lets it run the command. False when the interpreter has failed.
  Async<bool> fork(Command command, std::function<void(pid_t)> adopt);
  // Frees its memory, unless it is in an import, whose locks the workers may be waiting for.
  void retire();
  void end();

 private:
  struct Interpreter;
  void launch();
  Async<bool> await_answer(const bool& cancelled);
  static Async<> hear(std::shared_ptr<Interpreter> interpreter, Condition& changed);
  [[nodiscard]] std::string obstacle_in(std::vector<Command> commands) const;
  bool decline(const std::string& why);

  Loop& loop_;
  Reaper& reaper_;
  const WorkerSettings& settings_;
  const OutputSettings& output_;
  Duration patience_;
  std::string python_;
  Environment env_;
  std::shared_ptr<Interpreter> interpreter_;
  bool has_declined_ = false;
};

}  // namespace gpulaunch
