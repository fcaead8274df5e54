#include "launcher/process/signal_fd.hpp"

#include <sys/signalfd.h>

#include <csignal>

namespace gpulaunch {
namespace {

sigset_t signal_set(const std::vector<int>& signals) {
  sigset_t set;
  ::sigemptyset(&set);
  for (const int signal : signals) ::sigaddset(&set, signal);
  return set;
}

}  // namespace

void block_signals(const std::vector<int>& signals) {
  const auto set = signal_set(signals);
  ::pthread_sigmask(SIG_BLOCK, &set, nullptr);
  // An inherited "ignore" would pass on to the workers, and on SIGCHLD would discard their statuses.
  const struct sigaction by_default{};
  for (const int signal : signals) ::sigaction(signal, &by_default, nullptr);
}

std::vector<int> with_child_signal(std::vector<int> signals) {
  signals.push_back(SIGCHLD);
  return signals;
}

SignalFd::SignalFd(const std::vector<int>& signals) {
  block_signals(signals);
  const auto set = signal_set(signals);
  fd_.reset(checked(::signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK), "cannot make a signalfd"));
}

std::optional<int> SignalFd::next() const {
  signalfd_siginfo info{};
  if (::read(fd_.get(), &info, sizeof info) != sizeof info) return std::nullopt;
  return static_cast<int>(info.ssi_signo);
}

}  // namespace gpulaunch
