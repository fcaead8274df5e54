// Where a job's nodes come from, and how this process finds the others.
#pragma once

#include <optional>
#include <string>

#include "launcher/cli/settings.hpp"

namespace gpulaunch {

enum class Hosting {
  always,
  if_address_is_ours,
  leave_to_others,
};

struct Placement {
  int local_nodes = 1;       // agents to start here
  bool one_machine = false;  // the whole job, so nothing listens beyond loopback
  NodeCount nodes;
  std::string host;
  int port = 0;  // 0 for any free one
  Hosting hosting = Hosting::always;
  bool port_is_promised = false;  // the user expects MASTER_PORT to be this port
  std::optional<int> node_rank;
  bool rank_may_repeat = false;
  std::string run_id;
  std::optional<int> scheduler_index;
  std::string console;  // equal for nodes whose stderr ends up in one place
};

struct Surroundings {
  Environment env;
  std::string host;
  Strings own_addresses;
  std::string stderr_id;
  bool is_init = false;  // PID 1
  std::string fresh_id;  // for a job that needs a name of its own
};

// Throws UsageError.
Placement place(const Settings& settings, const Surroundings& here);

}  // namespace gpulaunch
