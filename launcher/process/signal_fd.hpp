#pragma once

#include <optional>
#include <vector>

#include "launcher/base/fd.hpp"

namespace gpulaunch {

// Blocks the signals in this thread and in those that it starts later, and delivers them through a descriptor.
class SignalFd {
 public:
  explicit SignalFd(const std::vector<int>& signals);
  [[nodiscard]] int get() const { return fd_.get(); }
  // For an owner that closes it.
  [[nodiscard]] int duplicate() const { return checked(::dup(fd_.get()), "cannot copy a descriptor"); }
  // Never waits.
  [[nodiscard]] std::optional<int> next() const;

 private:
  Fd fd_;
};

void block_signals(const std::vector<int>& signals);
std::vector<int> with_child_signal(std::vector<int> signals);

}  // namespace gpulaunch
