#pragma once

#include "launcher/base/environment.hpp"
#include "launcher/inventory/tree.hpp"
#include "launcher/model/failure.hpp"
#include "launcher/model/inventory.hpp"

namespace gpulaunch {

struct SystemQuery {
  bool needs_python = false;
  bool wants_packages = false;  // also asked for on a machine with a GPU, to find the NCCL that a job would load
  std::string script;           // a file for Python, to look for
  std::string program;          // or an executable
  std::string python;           // when the command names one
  std::string sysroot;
  bool will_connect = false;  // to other nodes, for which a snapshot's addresses are of no use
  Strings entrypoint;
};
GPULAUNCH_JSON(SystemQuery, needs_python, wants_packages, script, program, python, sysroot, will_connect, entrypoint)

struct SystemDiscovery {
  Inventory inventory;  // without the driver and the GPUs, but under --sysroot
  std::optional<EntrypointProblem> entrypoint_problem;
};
GPULAUNCH_JSON(SystemDiscovery, inventory, entrypoint_problem)

// All but Python and what only the GPU driver knows.
Inventory discover_hardware(const Tree& tree, const Environment& env, bool will_connect = false);
// For probes alone: it reads the user's files.
SystemDiscovery discover_system(const SystemQuery& query, const Environment& env);

// Adds what NCCL would read from the file. The first assignment of a name wins, in a file and across files.
void parse_nccl_conf(std::string_view content, const std::string& source, std::map<std::string, UserSetting>& settings);

}  // namespace gpulaunch
