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

std::vector<int> with_child_signal(std::vector<int> signals) {
  signals.push_back(SIGCHLD);
  return signals;
}

// The count of arguments, the arguments and the environment, each ended by a NUL.
Command read_exec_request(const std::string& request) {
  const auto fields = split(std::string_view(request).substr(0, request.size() - 1), '\0');
  const auto arguments = fields.begin() + 1 + parse_integer(fields.front()).value_or(0);
  Command command{.argv = {fields.begin() + 1, arguments}};
  for (auto field = arguments; field != fields.end(); field += 2) command.env[*field] = *(field + 1);
  return command;
}

}  // namespace

std::string exec_request(const Command& command) {
  std::string request = std::to_string(command.argv.size()) + '\0';
  for (const auto& argument : command.argv) request += argument + '\0';
  for (const auto& [name, value] : command.env) request.append(name + '\0').append(value + '\0');
  return request;
}

Keeper::Keeper(const std::vector<int>& forwarded_signals) : signals_(with_child_signal(forwarded_signals)) {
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
  ::setsid();
  become_subreaper();
  // Under another name, `pkill -9 gpulaunch` leaves one of the two to clear up.
  ::prctl(PR_SET_NAME, "gl-agent");
  return std::move(theirs);
}

int Keeper::keep() {
  while (!std::ranges::all_of(agents_, [](const Agent& agent) { return agent.status.has_value(); })) wait_for_events();
  if (agent_was_killed_) return exit_status::job_broken;
  for (auto& agent : agents_) {
    while (agent.link) read_link(agent);
    if (agent.status == 0 && !agent.said.empty()) {
      ::prctl(PR_SET_CHILD_SUBREAPER, 0);
      // A pending SIGPIPE from a closed console would kill the program as soon as the mask is lifted.
      std::ignore = SignalFd({SIGPIPE}).next();
      exec(read_exec_request(agent.said));
    }
  }
  // The nodes of a job end alike, but for those that were left out of it.
  const auto* in_job =
      find_by(agents_, [](const Agent& agent) { return agent.status != exit_status::check_failed; }, true);
  return (in_job != nullptr ? *in_job : agents_.front()).status.value_or(exit_status::internal_error);
}

void Keeper::wait_for_events() {
  std::vector<pollfd> watched{{signals_.get(), POLLIN, 0}};
  for (const auto& agent : agents_) watched.push_back({agent.link.get(), POLLIN, 0});
  ::poll(watched.data(), watched.size(), -1);
  for (std::size_t i = 0; i < agents_.size(); ++i) {
    if (watched[i + 1].revents != 0) read_link(agents_[i]);
  }
  while (const auto signal = signals_.next()) {
    if (*signal == SIGCHLD) {
      reap();
    } else {
      tell_agents(static_cast<char>(*signal));
    }
  }
}

void Keeper::read_link(Agent& agent) {
  std::array<char, 4096> chunk{};
  const auto got = ::recv(agent.link.get(), chunk.data(), chunk.size(), MSG_DONTWAIT);
  if (got > 0) {
    agent.said.append(chunk.data(), got);
  } else {
    agent.link.reset();
  }
}

void Keeper::tell_agents(char byte) {
  for (const auto& agent : agents_) ::send(agent.link.get(), &byte, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

void Keeper::reap() {
  int wait_status = 0;
  for (pid_t pid = 0; (pid = ::waitpid(-1, &wait_status, WNOHANG)) > 0;) {
    spared_.erase(pid);
    auto* agent = find_by(agents_, &Agent::pid, pid);
    if (agent == nullptr) continue;
    const auto status = ExitStatus::from_wait(wait_status);
    agent->status = status.as_shell_status();
    if (status.signal != 0) agent_was_killed_ = true;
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
