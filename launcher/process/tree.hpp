#pragma once

#include <sys/types.h>

#include <set>
#include <string>
#include <vector>

#include "launcher/base/time.hpp"

namespace gpulaunch {

// How long a process gets to die of SIGKILL. One that is stuck in a driver never does.
inline constexpr auto kill_timeout = 5s;

struct ProcessEntry {
  pid_t pid = 0;
  pid_t parent = 0;
  pid_t group = 0;
  std::string name;
};

struct ProcessUsage {
  std::uint64_t memory_bytes = 0;  // resident
  double running_seconds = 0;      // of all its threads
  double waiting_seconds = 0;      // of its main thread, for a processor
};

// All zero for one that is gone.
ProcessUsage read_usage(pid_t pid);

// Of /proc/PID/status, where the name has its colon.
std::string status_field(pid_t pid, std::string_view name);
bool has_handler(pid_t pid, int signal);
// Who can act on the signal for that process: itself, or the programs that a wrapper such as a shell has started.
std::vector<pid_t> find_handlers(pid_t pid, int signal, const std::vector<ProcessEntry>& processes);

// Orphans then become our children instead of init's, so nothing that we start can leave our tree.
void become_subreaper();
// Every descendant of this process, but for the spared ones and theirs.
std::vector<ProcessEntry> descendants(const std::set<pid_t>& spared = {});
// Kills and reaps descendants until none is left. Blocks, and returns those that outlast the timeout.
std::vector<ProcessEntry> kill_descendants(const std::set<pid_t>& spared = {}, Duration timeout = kill_timeout);
std::string describe_unkillable(const std::vector<ProcessEntry>& processes);

}  // namespace gpulaunch
