#pragma once

#include <functional>
#include <map>
#include <optional>

#include <set>
#include "launcher/base/async.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/process/signal_fd.hpp"
#include "launcher/process/spawn.hpp"

namespace gpulaunch {

// The agent's one place that waits for children, adopted orphans included.
class Reaper {
 public:
  explicit Reaper(Loop& loop);
  // Notified whenever children have been reaped.
  Condition& changes() { return reaped_; }
  // Every running process that a Child owns.
  [[nodiscard]] std::set<pid_t> owned() const;

 private:
  friend class Child;
  Async<> reap();

  SignalFd child_signal_;
  asio::posix::stream_descriptor readable_;
  Condition reaped_;
  std::map<pid_t, std::function<void(ExitStatus)>> watchers_;
};

// A running process. Destroying this kills its group, and leaves the reaping to the Reaper.
class Child {
 public:
  Child(Reaper& reaper, const Command& command, std::function<void()> on_exit)
      : Child(reaper, spawn(command), std::move(on_exit)) {}
  // Takes over a child that leads its own session, and has not ended.
  Child(Reaper& reaper, pid_t pid, std::function<void()> on_exit);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  [[nodiscard]] pid_t pid() const { return pid_; }
  [[nodiscard]] const std::optional<ExitStatus>& status() const { return status_; }
  // To the process alone, while it runs.
  void signal(int number) const;
  void signal_group(int number);

 private:
  Reaper& reaper_;
  pid_t pid_;
  std::optional<ExitStatus> status_;
  bool group_gone_ = false;
};

}  // namespace gpulaunch
