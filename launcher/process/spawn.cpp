#include "launcher/process/spawn.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <climits>
#include <csignal>

#include "launcher/base/fd.hpp"
#include "launcher/base/status.hpp"

namespace gpulaunch {
namespace {

// The same number on every architecture, and newer than the oldest headers that we build with.
constexpr long close_range_call = 436;

const rlimit& original_descriptor_limit() {
  static const rlimit limit = [] {
    rlimit found{};
    ::getrlimit(RLIMIT_NOFILE, &found);
    return found;
  }();
  return limit;
}

std::vector<char*> c_strings(Strings& strings) {
  std::vector<char*> pointers;
  for (auto& entry : strings) pointers.push_back(entry.data());
  pointers.push_back(nullptr);
  return pointers;
}

// By errno.
const Strings& exec_failures() {
  static const Strings reasons = [] {
    Strings all;
    for (int error = 0; error <= EHWPOISON; ++error) all.push_back(error_text(error) + '\n');
    all[ENOENT] = all[ENOTDIR] = "it, or its interpreter, was not found\n";
    all[EACCES] = all[EISDIR] = "it is not executable\n";
    all[E2BIG] = error_text(E2BIG) + ". Linux allows 128 KiB for one argument or variable\n";
    return all;
  }();
  return reasons;
}

// Everything is allocated before the fork: afterwards, another thread's locks may never be released.
class PreparedExec {
 public:
  explicit PreparedExec(const Command& command)
      : command_(command),
        arguments_(command.argv),
        entries_(environment_entries(command.env)),
        argv_(c_strings(arguments_)),
        envp_(c_strings(entries_)),
        complaint_(text("gpulaunch: cannot run {}: ", command.argv.at(0))),
        reasons_(exec_failures()),
        limit_(original_descriptor_limit()) {
    CPU_ZERO(&cpus_);
    for (const int cpu : command.cpus) CPU_SET(cpu, &cpus_);
  }

  static void close_other_descriptors() {
    if (::syscall(close_range_call, 3U, UINT_MAX, 0U) == 0) return;
    // Before Linux 5.9. Descriptors are handed out lowest first, so a long gap marks the end.
    for (int fd = 3, gap = 0; gap < 4096; ++fd) gap = ::close(fd) == 0 ? 0 : gap + 1;
  }

  void take_descriptors() const {
    if (command_.input >= 0) ::dup2(command_.input, STDIN_FILENO);
    if (command_.output >= 0) ::dup2(command_.output, STDOUT_FILENO);
    if (command_.errors >= 0) ::dup2(command_.errors, STDERR_FILENO);
  }

  [[noreturn]] void run() {
    if (!command_.cpus.empty()) ::sched_setaffinity(0, sizeof cpus_, &cpus_);
    ::setrlimit(RLIMIT_NOFILE, &limit_);
    sigset_t none;
    ::sigemptyset(&none);
    ::sigprocmask(SIG_SETMASK, &none, nullptr);
    environ = envp_.data();
    ::execvp(argv_.front(), argv_.data());
    const std::size_t error = errno;
    const bool missing = error == ENOENT || error == ENOTDIR;
    write_all(STDERR_FILENO, complaint_);
    write_all(STDERR_FILENO, reasons_[error < reasons_.size() ? error : EINVAL]);
    ::_exit(missing ? exit_status::not_found : exit_status::not_executable);
  }

 private:
  const Command& command_;
  Strings arguments_;
  Strings entries_;
  std::vector<char*> argv_;
  std::vector<char*> envp_;
  std::string complaint_;
  const Strings& reasons_;
  rlimit limit_;
  cpu_set_t cpus_{};
};

}  // namespace

// The count of arguments, the arguments, and each variable's name and value, all ended by a NUL.
std::string encode_command(const Command& command) {
  std::string bytes = std::to_string(command.argv.size()) + '\0';
  for (const auto& argument : command.argv) bytes += argument + '\0';
  for (const auto& [name, value] : command.env) bytes.append(name + '\0').append(value + '\0');
  return bytes;
}

Command decode_command(std::string_view bytes) {
  const auto fields = split(bytes, '\0');
  const std::size_t arguments = parse_integer(fields.at(0)).value_or(0);
  Command command;
  for (std::size_t at = 1; at <= arguments; ++at) command.argv.push_back(fields.at(at));
  for (auto at = arguments + 1; at + 1 < fields.size(); at += 2) command.env[fields[at]] = fields[at + 1];
  return command;
}

pid_t spawn(const Command& command) {
  PreparedExec prepared(command);
  const pid_t parent = ::getpid();
  // No temporary: the child would free it.
  const auto failure = "cannot start " + command.argv.front();
  const pid_t child = checked(::fork(), failure);
  if (child != 0) return child;
  die_with(parent);
  ::setsid();
  prepared.take_descriptors();
  PreparedExec::close_other_descriptors();
  prepared.run();
}

void exec(const Command& command) { PreparedExec(command).run(); }

void signal_group(pid_t leader, int signal) {
  // A child that has not yet reached its setsid has no group.
  if (::kill(-leader, signal) != 0 && ::getpgid(leader) == ::getpgrp()) ::kill(leader, signal);
}

void die_with(pid_t parent) {
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != parent) ::_exit(exit_status::from_signal(SIGKILL));
}

void raise_descriptor_limit() {
  const rlimit raised{original_descriptor_limit().rlim_max, original_descriptor_limit().rlim_max};
  ::setrlimit(RLIMIT_NOFILE, &raised);
}

void reserve_standard_descriptors() {
  Fd placeholder(::open("/dev/null", O_RDWR));
  while (placeholder && placeholder.get() <= STDERR_FILENO) placeholder = Fd(::dup(placeholder.release()));
}

}  // namespace gpulaunch
