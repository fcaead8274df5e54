// Commands in which another launcher would hang, or split the job. No I/O.
#pragma once

#include "launcher/other_launchers/command.hpp"

namespace gpulaunch {

// The job that gpulaunch was asked for.
struct OuterJob {
  Strings own_words;  // its flags, as they were typed
  int nodes = 1;
  bool has_size = false;         // from the user or a scheduler
  bool asked_for_nodes = false;  // with --nodes, which gives a node a worker for each GPU
};

// Throws LaunchError, with the line that works.
void refuse_misuse(const LauncherCommand& command, const WorkerSettings& workers, const OuterJob& job);
// Throws UsageError.
[[noreturn]] void refuse_with_line(const std::string& problem, const Strings& own_words, const Strings& entrypoint);
// About a launcher inside a shell's command, which we cannot complete. Empty when there is nothing to say.
std::string doubt_shell_command(const WorkerSettings& workers, const OuterJob& job);

}  // namespace gpulaunch
