// Makes another launcher start the job that gpulaunch has formed and checked.
#pragma once

#include "launcher/base/environment.hpp"
#include "launcher/other_launchers/misuse.hpp"

namespace gpulaunch {

// Before the job forms: takes the count of workers from the command, and its own ideas of a meeting out of it. Returns
// warnings. Blocks for Accelerate. Throws UsageError.
Strings adapt_to_launcher(const LauncherCommand& command, const OuterJob& job, WorkerSettings& workers,
                          Environment& env);

struct NodePlace {
  int nodes = 1;
  int node_rank = 0;
  int workers = 1;
  int first_rank = 0;
  int world_size = 1;
  std::string master_addr;
  int master_port = 0;
  std::string visible_devices;
  std::string host_file;  // a path that can be written
};

struct HandOver {
  Strings entrypoint;
  std::string host_file;  // its content, where one is needed
};

// Once it has: the entrypoint, with this node's place among its flags. No I/O.
HandOver tell_place(const WorkerSettings& workers, const NodePlace& place);
// The node's place for any program, and nothing that would make it take itself for a worker.
void set_place_variables(const WorkerSettings& workers, const NodePlace& place, const Strings& entrypoint,
                         Environment& env);

}  // namespace gpulaunch
