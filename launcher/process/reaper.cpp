#include "launcher/process/reaper.hpp"

#include <sys/wait.h>

#include <csignal>

namespace gpulaunch {

Reaper::Reaper(Loop& loop) : child_signal_({SIGCHLD}), readable_(loop, child_signal_.duplicate()), reaped_(loop) {
  start(loop, reap());
}

std::set<pid_t> Reaper::owned() const {
  std::set<pid_t> pids;
  for (const auto& [pid, watcher] : watchers_) pids.insert(pid);
  return pids;
}

Async<> Reaper::reap() {
  while (true) {
    std::array<char, 1024> pending_signals{};
    co_await readable_.async_read_some(asio::buffer(pending_signals), asio::use_awaitable);
    int status = 0;
    for (pid_t pid = 0; (pid = ::waitpid(-1, &status, WNOHANG)) > 0;) {
      if (const auto watcher = watchers_.extract(pid)) watcher.mapped()(ExitStatus::from_wait(status));
    }
    reaped_.notify();
  }
}

Child::Child(Reaper& reaper, pid_t pid, std::function<void()> on_exit) : reaper_(reaper), pid_(pid) {
  reaper_.watchers_[pid_] = [this, on_exit = std::move(on_exit)](ExitStatus status) {
    status_ = status;
    group_gone_ = ::kill(-pid_, 0) != 0;
    on_exit();
  };
}

Child::~Child() {
  signal_group(SIGKILL);
  if (!status_) reaper_.watchers_.erase(pid_);
}

void Child::signal(int number) const {
  if (!status_) ::kill(pid_, number);
}

void Child::signal_group(int number) {
  // Once the leader is reaped and its group is empty, the number may go to a stranger; a live process under it is one.
  if (status_ && ::kill(pid_, 0) == 0) group_gone_ = true;
  if (!group_gone_) gpulaunch::signal_group(pid_, number);
}

}  // namespace gpulaunch
