#include "launcher/process/keeper.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

#include "launcher/base/ranges.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/base/status.hpp"
#include "launcher/process/tree.hpp"

namespace gpulaunch {
namespace {

// An agent has already waited for whatever it could not kill, and has named it.
constexpr auto second_look = 100ms;
constexpr char lease_mark = 'L';
constexpr char exec_mark = 'X';
constexpr std::size_t lease_digits = 20;

}  // namespace

void tell_keeper_of_lease(int link, Instant lease_end) {
  const auto words = text("{}{:0{}}", lease_mark, lease_end.time_since_epoch().count(), lease_digits);
  ::send(link, words.data(), words.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

void ask_keeper_to_exec(int link, const Command& command) { write_all(link, exec_mark + encode_command(command)); }

int common_status(const std::vector<int>& statuses, bool independent) {
  // Only a job that succeeded gives a node 0. The last two may be a node's own, in a job that went on without it.
  const auto weight = [&](int status) {
    if (status == exit_status::success) return independent ? 4 : 0;
    return 1 + static_cast<int>(status == exit_status::job_broken) +
           2 * static_cast<int>(status == exit_status::check_failed);
  };
  return *std::ranges::min_element(statuses, {}, weight);
}

Keeper::Keeper(const std::vector<int>& forwarded_signals, Fd control)
    : signals_(with_child_signal(forwarded_signals)), control_(std::move(control)) {
  // A closed pipe or a file size limit must come back as an error from write.
  block_signals({SIGPIPE, SIGXFSZ});
  become_subreaper();
  for (const auto& process : descendants()) spared_.insert(process.pid);
}

std::optional<Fd> Keeper::fork_agent() {
  auto [ours, theirs] = make_socket_pair();
  const pid_t pid = checked(::fork(), "cannot start an agent");
  if (pid != 0) {
    agents_.push_back({pid, std::move(ours)});
    return std::nullopt;
  }
  // A sibling's link must close when the keeper dies, so no copy of it may stay here.
  agents_.clear();
  control_.reset();
  ::setsid();
  become_subreaper();
  // Under another name, `pkill -9 gpulaunch` leaves one of the two to clear up.
  ::prctl(PR_SET_NAME, "gl-agent");
  return std::move(theirs);
}

int Keeper::keep() {
  while (!std::ranges::all_of(agents_, [](const Agent& agent) { return agent.status.has_value(); })) wait_for_events();
  for (auto& agent : agents_) {
    while (agent.link) read_link(agent);
    if (agent.status == 0 && !agent.said.empty()) return hand_over(decode_command(agent.said.substr(1)));
  }
  return common_status(
      collect(agents_, [](const Agent& agent) { return agent.status.value_or(exit_status::internal_error); }));
}

int Keeper::hand_over(const Command& command) {
  if (control_) {
    // Somebody has to hear the starter's signals, and see it go.
    agents_.clear();
    auto& program = agents_.emplace_back(Agent{spawn(command)});
    while (!program.status) wait_for_events();
    return *program.status;
  }
  ::prctl(PR_SET_CHILD_SUBREAPER, 0);
  // A pending SIGPIPE from a closed console would kill the program as soon as the mask is lifted.
  std::ignore = SignalFd({SIGPIPE}).next();
  exec(command);
}

void Keeper::wait_for_events() {
  std::vector<pollfd> watched{{signals_.get(), POLLIN, 0}};
  for (const auto& agent : agents_) watched.push_back({agent.link.get(), POLLIN, 0});
  watched.push_back({control_.get(), POLLIN, 0});
  auto next_look = never;
  for (const auto& agent : agents_) next_look = std::min(next_look, agent.lease.next_look());
  ::poll(watched.data(), watched.size(), poll_timeout(next_look));
  if (watched.back().revents != 0) read_control();
  for (std::size_t i = 0; i < agents_.size(); ++i) {
    if (watched[i + 1].revents != 0) read_link(agents_[i]);
    enforce_lease(agents_[i]);
  }
  while (const auto signal = signals_.next()) {
    if (*signal == SIGCHLD) {
      reap();
    } else {
      tell_agents(static_cast<char>(*signal));
    }
  }
}

void Keeper::read_control() {
  char byte = 0;
  if (::read(control_.get(), &byte, 1) == 1) {
    tell_agents(byte);
    return;
  }
  // The agents clear up when we are gone, but a program that took their place would not.
  if (!agents_.front().link) kill_descendants(spared_);
  ::_exit(exit_status::job_broken);
}

void Keeper::read_link(Agent& agent) {
  std::array<char, 4096> chunk{};
  const auto got = ::recv(agent.link.get(), chunk.data(), chunk.size(), MSG_DONTWAIT);
  if (got > 0) {
    agent.said.append(chunk.data(), got);
  } else {
    agent.link.reset();
    agent.lease = {};
  }
  for (; agent.said.starts_with(lease_mark) && agent.said.size() > lease_digits; agent.said.erase(0, 1 + lease_digits))
    agent.lease.renew(Instant(Duration(parse_integer(agent.said.substr(1, lease_digits)).value_or(0))));
}

void Keeper::enforce_lease(Agent& agent) const {
  const auto step = agent.lease.look(Clock::now());
  if (step == Lease::Step::none) return;
  auto spared = spared_;
  for (const auto& other : agents_) {
    if (other.pid != agent.pid) spared.insert(other.pid);
  }
  const int signal = step == Lease::Step::kill ? SIGKILL : SIGSTOP;
  for (const auto& process : descendants(spared)) {
    if (process.pid != agent.pid) ::kill(process.pid, step == Lease::Step::thaw ? SIGCONT : signal);
  }
}

void Keeper::tell_agents(char byte) {
  for (const auto& agent : agents_) {
    if (agent.link) {
      ::send(agent.link.get(), &byte, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    } else if (!agent.status && byte != sibling_agent_ended) {
      ::kill(agent.pid, byte);
    }
  }
}

void Keeper::reap() {
  int wait_status = 0;
  for (pid_t pid = 0; (pid = ::waitpid(-1, &wait_status, WNOHANG)) > 0;) {
    spared_.erase(pid);
    auto* agent = find_by(agents_, &Agent::pid, pid);
    if (agent == nullptr) continue;
    const auto status = ExitStatus::from_wait(wait_status);
    agent->status = status.signal != 0 ? exit_status::job_broken : status.code;
    if (!status.succeeded()) tell_agents(sibling_agent_ended);

    auto spared = spared_;
    for (const auto& other : agents_) {
      if (!other.status) spared.insert(other.pid);
    }
    const auto stuck = kill_descendants(spared, status.signal != 0 ? kill_patience : Duration(second_look));
    if (status.signal == 0) continue;
    write_all(STDERR_FILENO,
              text("gpulaunch: the agent (pid {}) {}, so its workers were killed\n", pid, status.describe()));
    if (!stuck.empty()) write_all(STDERR_FILENO, text("gpulaunch: {}\n", describe_unkillable(stuck)));
  }
}

}  // namespace gpulaunch
