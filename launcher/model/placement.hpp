// Where a job's nodes come from, and how this process finds the others.
#pragma once

#include "launcher/model/settings.hpp"

namespace gpulaunch {

// One of the nodes that a launcher starts on its own machine, or of the tasks that a scheduler does.
struct LocalNode {
  int index = 0;
  int count = 1;
};

struct ListedHost {
  std::string name;  // as ssh takes it, so perhaps with a user
  std::optional<int> slots;
  bool operator==(const ListedHost&) const = default;
};

// What a command that starts nodes on other machines tells them.
struct StarterNote {
  double age_seconds = 0;  // of that command
  std::string server_host;
  int server_port = 0;  // 0 where it leaves the server to the first node
};
GPULAUNCH_JSON(StarterNote, age_seconds, server_host, server_port)

enum class Hosting {
  always,
  if_address_is_ours,
  leave_to_others,
  if_first_in_backend,
};

enum class Starter { none, srun, ssh };

// What a scheduler set aside for the job on this machine.
struct Allocation {
  int gpus = 0;          // 0 where it does not say
  int gpus_in_step = 0;  // of those, under Slurm
};

struct Placement {
  // With a starter, this process is not a node, and the fields below `run_id` mean nothing.
  Starter starter = Starter::none;
  int nodes_to_start = 0;
  std::vector<ListedHost> hosts;
  NodeCount nodes;
  int spares = 0;
  std::string run_id;

  int local_nodes = 1;       // agents to start here
  bool one_machine = false;  // the whole job is this process's
  bool loopback_only = false;
  bool one_command = false;  // started every node and gathers their output, so no other will come
  std::string host;
  int port = 0;                  // 0 for any free one
  std::vector<int> other_ports;  // to try in turn, where the user named none
  Hosting hosting = Hosting::always;
  bool port_is_promised = false;  // the user expects MASTER_PORT to be this port
  std::optional<int> node_rank;
  bool rank_may_repeat = false;
  std::optional<int> scheduler_index;
  bool index_is_rank = false;  // the scheduler has told the job so, and the topology must not change it
  Strings switches;            // above this machine, from the top down
  std::string console;         // equal for nodes whose stderr ends up in one place
  LocalNode task;              // among the scheduler's tasks on this host
  std::string task_group;      // equal for those tasks, and for no others
  std::optional<Allocation> allocation;
  Findings findings;         // about machines that the job leaves out
  std::string waiting_hint;  // why the others may never come
  std::string rank_doubt;    // why node_rank may be a slip
  bool counted_by_scheduler = false;
  bool answers_for_slurm = false;  // the workers' SLURM_ variables are to describe them
  bool starter_hosts_server = false;

  [[nodiscard]] bool can_lose_a_node() const { return std::max(nodes_to_start, local_nodes) > nodes.min; }
};

}  // namespace gpulaunch
