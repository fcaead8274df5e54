#include "launcher/base/signals.hpp"

#include <sys/wait.h>

#include <array>
#include <csignal>

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {
namespace {

struct NamedSignal {
  int number;
  std::string_view name;
};

// glibc can do this itself only from 2.32.
constexpr auto named_signals = std::to_array<NamedSignal>({
    {SIGHUP, "SIGHUP"},   {SIGINT, "SIGINT"},   {SIGQUIT, "SIGQUIT"},     {SIGILL, "SIGILL"},   {SIGTRAP, "SIGTRAP"},
    {SIGABRT, "SIGABRT"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},       {SIGKILL, "SIGKILL"}, {SIGUSR1, "SIGUSR1"},
    {SIGSEGV, "SIGSEGV"}, {SIGUSR2, "SIGUSR2"}, {SIGPIPE, "SIGPIPE"},     {SIGALRM, "SIGALRM"}, {SIGTERM, "SIGTERM"},
    {SIGCHLD, "SIGCHLD"}, {SIGCONT, "SIGCONT"}, {SIGSTOP, "SIGSTOP"},     {SIGTSTP, "SIGTSTP"}, {SIGURG, "SIGURG"},
    {SIGXCPU, "SIGXCPU"}, {SIGXFSZ, "SIGXFSZ"}, {SIGVTALRM, "SIGVTALRM"}, {SIGPROF, "SIGPROF"}, {SIGWINCH, "SIGWINCH"},
    {SIGIO, "SIGIO"},     {SIGPWR, "SIGPWR"},   {SIGSYS, "SIGSYS"},
});

}  // namespace

std::string signal_name(int signal) {
  const auto* known = find_by(named_signals, &NamedSignal::number, signal);
  return known != nullptr ? std::string(known->name) : text("signal {}", signal);
}

std::optional<int> signal_number(std::string_view name) {
  const auto* known = find_by(named_signals, &NamedSignal::name, name);
  return known != nullptr ? std::optional(known->number) : std::nullopt;
}

ExitStatus ExitStatus::from_wait(int wait_status) {
  return WIFSIGNALED(wait_status) ? ExitStatus{.signal = WTERMSIG(wait_status)}
                                  : ExitStatus{.code = WEXITSTATUS(wait_status)};
}

int ExitStatus::as_shell_status() const { return signal != 0 ? exit_status::from_signal(signal) : code; }

std::string ExitStatus::describe() const {
  return signal != 0 ? "was killed by " + signal_name(signal) : text("exited with status {}", code);
}

}  // namespace gpulaunch
