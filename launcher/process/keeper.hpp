// A node is two processes. The one that the user started is the keeper: it forks the agent, passes signals on to it,
// and kills whatever the agent leaves behind. The agent, in a session of its own, does the same when the keeper dies,
// so not even a SIGKILL to the keeper's whole process group leaves a worker running.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "launcher/base/fd.hpp"
#include "launcher/process/lease.hpp"
#include "launcher/process/signal_fd.hpp"
#include "launcher/process/spawn.hpp"

namespace gpulaunch {

// The keeper sends an agent single bytes: a signal's number, or this.
inline constexpr char sibling_agent_ended = 0;

// The job's status, from its nodes'. They are `independent` when other programs took their places.
int common_status(const std::vector<int>& statuses, bool independent = false);

// What an agent can say on its link. The keeper replaces itself with the command once the agent has exited.
void tell_keeper_of_lease(int link, Instant lease_end);
void ask_keeper_to_exec(int link, const Command& command);

class Keeper {
 public:
  // `control`, where there is one, is read like signals, and its end ends the node.
  Keeper(const std::vector<int>& forwarded_signals, Fd control);

  // In the new agent, returns its link to the keeper; in the keeper, nothing.
  std::optional<Fd> fork_agent();
  // Until every agent has ended. Returns the launch's exit status.
  int keep();

 private:
  struct Agent {
    pid_t pid = 0;
    Fd link;
    std::string said;
    std::optional<int> status;
    Lease lease;
  };

  int hand_over(const Command& command);
  void wait_for_events();
  void read_control();
  void tell_agents(char byte);
  void enforce_lease(Agent& agent) const;
  void reap();
  static void read_link(Agent& agent);

  SignalFd signals_;
  Fd control_;
  std::vector<Agent> agents_;
  // Children from before our exec, such as the `tee` of a shell's process substitution, are not the job's.
  std::set<pid_t> spared_;
};

}  // namespace gpulaunch
