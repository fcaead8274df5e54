#pragma once

#include <csignal>
#include "launcher/base/ranges.hpp"
#include "launcher/base/time.hpp"

namespace gpulaunch {

// What the user's signals ask of a process that passes them on.
class StopSignals {
 public:
  StopSignals(std::vector<int> signals, double grace_seconds)
      : signals_(std::move(signals)), grace_(from_seconds(grace_seconds)) {}

  // False for a signal that does not stop the job.
  bool hear(int signal) {
    if (!has(signals_, signal)) return false;
    if (first_ == 0) first_ = signal;
    if (signal == SIGINT) ++interrupts_;
    return true;
  }

  // 0 until one has come.
  [[nodiscard]] int first() const { return first_; }
  // After a second Ctrl-C.
  [[nodiscard]] bool is_urgent() const { return interrupts_ > 1; }
  // What the workers get.
  [[nodiscard]] Duration grace() const { return is_urgent() ? Duration() : grace_; }

  // With those that are only passed on to the workers.
  [[nodiscard]] std::vector<int> all() const {
    auto signals = signals_;
    append(signals, {SIGUSR1, SIGUSR2});
    return signals;
  }

 private:
  std::vector<int> signals_;
  Duration grace_;
  int first_ = 0;
  int interrupts_ = 0;
};

}  // namespace gpulaunch
