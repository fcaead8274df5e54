#include "launcher/process/probe.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>
#include <thread>

#include "launcher/base/files.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/base/status.hpp"
#include "launcher/process/spawn.hpp"

namespace gpulaunch {
namespace {

// Releasing a GPU takes the driver a moment. Past this, the process is stuck in it.
constexpr auto release_timeout = 3s;

std::string reap_killed(pid_t pid) {
  const auto deadline = Clock::now() + release_timeout;
  int status = 0;
  while (::waitpid(pid, &status, WNOHANG) == 0) {
    if (Clock::now() >= deadline) return text("is stuck as pid {}", pid);
    std::this_thread::sleep_for(1ms);
  }
  return ExitStatus::from_wait(status).describe();
}

}  // namespace

JsonLines JsonLines::standard() {
  Fd replies(checked(::fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0), "dup"));
  ::dup2(STDERR_FILENO, STDOUT_FILENO);
  return {STDIN_FILENO, std::move(replies)};
}

void JsonLines::send(const Json& value) { write_all(output_.get(), dump_json(value) + '\n'); }

std::optional<Json> JsonLines::receive(Instant deadline) {
  const auto line = reader_.next(deadline);
  if (!line) return std::nullopt;
  return std::optional<Json>(std::in_place, parse_json(*line));
}

CapturedOutput::CapturedOutput() : file_(checked(::memfd_create("output", MFD_CLOEXEC), "memfd_create")) {}

void CapturedOutput::take_over_streams() const {
  ::dup2(file_.get(), STDOUT_FILENO);
  ::dup2(file_.get(), STDERR_FILENO);
}

std::string CapturedOutput::text(const Strings& marks) const {
  constexpr std::size_t longest = 300;
  const auto output = read_file(gpulaunch::text("/proc/self/fd/{}", file_.get()), 1U << 20U).value_or("");
  for (const auto& mark : marks) {
    if (const auto at = output.find(mark); at != std::string::npos)
      return output.substr(at, std::min(output.find('\n', at) - at, longest));
  }
  return last_lines(output, 1).substr(0, longest);
}

Helper::Helper(const Strings& argv, const Environment& env) {
  const auto no_input = make_pipe().read;
  pid_ = spawn({.argv = argv,
                .env = env,
                .input = no_input.get(),
                .output = output_.write.get(),
                .errors = errors_.descriptor()});
  output_.write.reset();
}

std::string Helper::end() {
  if (pid_ == 0) return "has ended";
  signal_group(pid_, SIGKILL);
  const auto how = reap_killed(std::exchange(pid_, 0));
  const auto words = last_output();
  return words.empty() ? how : text("{}: {}", how, words);
}

Subprobe::Subprobe(const std::function<void(JsonLines&)>& work) {
  auto [ours, theirs] = make_socket_pair();
  const pid_t parent = ::getpid();
  pid_ = checked(::fork(), "cannot start a probe");
  if (pid_ != 0) {
    lines_ = std::make_unique<JsonLines>(std::move(ours));
    return;
  }
  die_with(parent);
  ours.reset();
  JsonLines lines(std::move(theirs));
  try {
    work(lines);
  } catch (const std::exception& error) {
    write_all(STDERR_FILENO, text("{}\n", error.what()));
    ::_exit(exit_status::internal_error);
  }
  // Not exit: the driver's own clean-up is slow, and can hang.
  ::_exit(0);
}

bool Subprobe::is_stopped() const {
  siginfo_t state{};
  return pid_ != 0 && ::waitid(P_PID, pid_, &state, WSTOPPED | WNOHANG | WNOWAIT) == 0 && state.si_pid != 0;
}

void Subprobe::kill() const {
  if (pid_ != 0) ::kill(pid_, SIGKILL);
}

std::string Subprobe::end() {
  if (pid_ == 0) return "has ended";
  kill();
  return reap_killed(std::exchange(pid_, 0));
}

}  // namespace gpulaunch
