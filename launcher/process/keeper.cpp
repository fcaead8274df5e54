#include "launcher/process/keeper.hpp"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>

#include "launcher/base/log.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/process/keeper_link.hpp"
#include "launcher/process/tree.hpp"

namespace gpulaunch {
namespace {

// An agent has already waited for whatever it could not kill, and has named it.
constexpr auto second_look = 100ms;
constexpr auto ping_interval = 500ms;
// For an agent that may only be slow, on a busy machine.
constexpr auto answer_time = 10s;
constexpr auto urgent_answer_time = 2s;

}  // namespace

int common_status(const std::vector<int>& statuses, bool any_failure_counts) {
  // Only a job that succeeded gives a node 0. The last two may be a node's own, in a job that went on without it.
  const auto weight = [&](int status) {
    if (status == exit_status::success) return any_failure_counts ? 4 : 0;
    return 1 + static_cast<int>(status == exit_status::job_broken) +
           2 * static_cast<int>(status == exit_status::check_failed);
  };
  return *std::ranges::min_element(statuses, {}, weight);
}

Keeper::Keeper(StopSignals stop, Fd control)
    : stop_(std::move(stop)), signals_(with_child_signal(stop_.all())), control_(std::move(control)) {
  // A closed pipe or a file size limit must come back as an error from write.
  block_signals({SIGPIPE, SIGXFSZ});
  become_subreaper();
  for (const auto& process : descendants()) spared_.insert(process.pid);
}

Keeper::~Keeper() {
  if (std::ranges::all_of(agents_, [](const Agent& agent) { return agent.status.has_value(); })) return;
  kill_descendants(spared_);
  for (const auto& agent : agents_) agent.remove_files();
}

std::optional<Fd> Keeper::fork_agent(std::function<void()> remove_files) {
  auto [ours, theirs] = make_socket_pair();
  const pid_t pid = checked(::fork(), "cannot start an agent");
  if (pid != 0) {
    agents_.push_back({pid, std::move(ours), std::move(remove_files)});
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

std::vector<int> Keeper::keep() {
  while (!std::ranges::all_of(agents_, [](const Agent& agent) { return agent.status.has_value(); })) wait_for_events();
  for (auto& agent : agents_) {
    while (agent.link) read_link(agent);
    if (agent.status == 0 && agent.successor) return {hand_over(*std::exchange(agent.successor, {}))};
  }
  return collect(agents_, [](const Agent& agent) { return agent.status.value_or(exit_status::internal_error); });
}

int Keeper::hand_over(const Command& command) {
  if (control_) {
    // Somebody has to hear the starter's signals, and see it go.
    agents_.clear();
    auto& program = agents_.emplace_back(Agent{spawn(command), {}, [] {}});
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
  auto next_look = next_ping_;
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
      pass_on(static_cast<char>(*signal));
    }
  }
  if (Clock::now() >= next_ping_) ping_agents();
}

void Keeper::read_control() {
  char byte = 0;
  if (::read(control_.get(), &byte, 1) == 1) {
    pass_on(byte);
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
    agent.unread.append(chunk.data(), got);
  } else {
    agent.link.reset();
    agent.lease = {};
  }
  using Kind = AgentMessage::Kind;
  while (const auto message = take_agent_message(agent.unread)) {
    const auto number = parse_integer(message->content).value_or(0);
    agent.unanswered_pings = 0;
    if (message->kind == Kind::lease) agent.lease.renew(Instant(Duration(number)));
    if (message->kind == Kind::server_pid) agent.server = static_cast<pid_t>(number);
    if (message->kind == Kind::job_ended) expect_answers_within(answer_time);
    if (message->kind == Kind::exec) agent.successor = decode_command(message->content);
  }
}

void Keeper::enforce_lease(Agent& agent) const {
  const auto step = agent.lease.look(Clock::now());
  if (step == Lease::Step::none) return;
  auto spared = spared_;
  spared.insert(agent.server);
  for (const auto& other : agents_) {
    if (other.pid != agent.pid) spared.insert(other.pid);
  }
  const int signal = step == Lease::Step::kill ? SIGKILL : SIGSTOP;
  for (const auto& process : descendants(spared)) {
    if (process.pid != agent.pid) ::kill(process.pid, step == Lease::Step::thaw ? SIGCONT : signal);
  }
}

void Keeper::pass_on(char byte) {
  const bool stops_the_job = stop_.hear(byte);
  if (stops_the_job) expect_answers_within(stop_.is_urgent() ? urgent_answer_time : stop_.grace() + answer_time);
  for (const auto& agent : agents_) {
    if (agent.status) continue;
    if (agent.link) {
      ::send(agent.link.get(), &byte, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    } else if (byte != sibling_agent_ended) {
      ::kill(agent.pid, byte);
    }
    // A suspended agent could not give its workers their grace.
    if (stops_the_job) ::kill(agent.pid, SIGCONT);
  }
}

void Keeper::expect_answers_within(Duration time) {
  pings_allowed_ = static_cast<int>(std::min<std::int64_t>(pings_allowed_, time / ping_interval));
  next_ping_ = std::min(next_ping_, Clock::now() + ping_interval);
}

void Keeper::ping_agents() {
  next_ping_ = Clock::now() + ping_interval;
  for (auto& agent : agents_) {
    if (agent.status || !agent.link) continue;
    ::send(agent.link.get(), &keeper_ping, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (++agent.unanswered_pings <= pings_allowed_) continue;
    if (!std::exchange(agent.was_killed, true)) {
      ::kill(agent.pid, SIGKILL);
    } else if (agent.unanswered_pings > pings_allowed_ + kill_timeout / ping_interval) {
      agent.link.reset();
      clear_up_after(agent, {.signal = SIGKILL});
    }
  }
}

void Keeper::reap() {
  int wait_status = 0;
  for (pid_t pid = 0; (pid = ::waitpid(-1, &wait_status, WNOHANG)) > 0;) {
    spared_.erase(pid);
    if (auto* agent = find_by(agents_, &Agent::pid, pid)) clear_up_after(*agent, ExitStatus::from_wait(wait_status));
  }
}

void Keeper::clear_up_after(Agent& agent, ExitStatus status) {
  agent.status = status.signal != 0 ? exit_status::job_broken : status.code;
  if (agent.was_killed && stop_.first() != 0) agent.status = exit_status::from_signal(stop_.first());
  if (!status.succeeded()) pass_on(sibling_agent_ended);

  auto spared = spared_;
  for (const auto& other : agents_) {
    if (!other.status) spared.insert(other.pid);
  }
  const auto stuck = kill_descendants(spared, status.signal != 0 ? kill_timeout : Duration(second_look));
  if (status.signal != 0 || status.code == exit_status::internal_error) agent.remove_files();
  if (status.signal == 0) return;
  log::error(agent.was_killed
                 ? text("the agent (pid {}) did not answer, so it and its workers were killed", agent.pid)
                 : text("the agent (pid {}) {}, so its workers were killed", agent.pid, status.describe()));
  if (!stuck.empty()) log::error(describe_unkillable(stuck));
}

}  // namespace gpulaunch
