// Where a job's nodes come from, and how this process finds the others.
#pragma once

#include <optional>
#include <string>

#include "launcher/cli/settings.hpp"
#include "launcher/placement/gpu_share.hpp"
#include "launcher/placement/host_list.hpp"

namespace gpulaunch {

enum class Hosting {
  always,
  if_address_is_ours,
  leave_to_others,
};

enum class Starter { none, srun, ssh };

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
  std::string console;  // equal for nodes whose stderr ends up in one place
  LocalNode task;       // among the scheduler's tasks on this host
  bool counted_by_scheduler = false;
  bool answers_for_slurm = false;  // the workers' SLURM_ variables are to describe them
};

// What a node that was started over ssh is told.
struct SshNode {
  int index = 0;
  int count = 1;
  std::string first_host;
  std::string run_id;
  std::optional<int> slots;
};
GPULAUNCH_JSON(SshNode, index, count, first_host, run_id, slots)

struct Surroundings {
  Environment env;
  std::string host;
  std::string qualified_name;  // of a pod
  Strings own_addresses;
  std::vector<ListedHost> hosts;
  std::optional<SshNode> over_ssh;
  std::string stderr_id;
  bool is_init = false;  // PID 1
  std::string fresh_id;  // for a job that needs a name of its own
};

// Throws UsageError.
Placement place(const Settings& settings, const Surroundings& here);

}  // namespace gpulaunch
