// A node is two processes. The one that the user started is the keeper: it forks the agent, passes signals on to it,
// and kills whatever the agent leaves behind. The agent, in a session of its own, does the same when the keeper dies,
// so not even a SIGKILL to the keeper's whole process group leaves a worker running.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include <climits>
#include <functional>
#include "launcher/base/fd.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/model/lease.hpp"
#include "launcher/process/signal_fd.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/process/stop_signals.hpp"

namespace gpulaunch {

// The job's status, from its nodes'. With `any_failure_counts`, one node's success does not speak for the job.
int common_status(const std::vector<int>& statuses, bool any_failure_counts);

class Keeper {
 public:
  // `control`, where there is one, is read like signals, and its end ends the node.
  Keeper(StopSignals stop, Fd control);
  Keeper(const Keeper&) = delete;
  Keeper& operator=(const Keeper&) = delete;
  // Kills the agents that still run.
  ~Keeper();

  // In the new agent, returns its link to the keeper; in the keeper, nothing. `remove_files` is called if the agent
  // could not remove its own.
  std::optional<Fd> fork_agent(std::function<void()> remove_files);
  // Until every agent has ended. Returns their statuses, or that of the program that took their place.
  std::vector<int> keep();

 private:
  struct Agent {
    pid_t pid = 0;
    Fd link;
    std::function<void()> remove_files;
    std::string unread;
    std::optional<Command> successor;
    pid_t server = 0;
    Lease lease;
    int unanswered_pings = 0;
    bool was_killed = false;
    std::optional<int> status;
  };

  int hand_over(const Command& command);
  void wait_for_events();
  void read_control();
  void read_link(Agent& agent);
  void pass_on(char byte);
  void expect_answers_within(Duration time);
  void ping_agents();
  void enforce_lease(Agent& agent) const;
  void reap();
  void clear_up_after(Agent& agent, ExitStatus status);

  StopSignals stop_;
  SignalFd signals_;
  Fd control_;
  std::vector<Agent> agents_;
  // Children from before our exec, such as the `tee` of a shell's process substitution, are not the job's.
  std::set<pid_t> spared_;
  // Once the job should be over, an agent that misses this many is killed. They are counted, and not timed, since the
  // keeper may be suspended too.
  int pings_allowed_ = INT_MAX;
  Instant next_ping_ = never;
};

}  // namespace gpulaunch
