#include <poll.h>
#include <sys/wait.h>

#include <csignal>

#include "launcher/base/ranges.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/process/probe.hpp"
#include "launcher/process/signal_fd.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/starter/starters.hpp"

namespace gpulaunch {
namespace {

constexpr auto controller_time = 20s;

Command srun_command(const StartOrder& order, const std::string& step_name) {
  const int nodes = order.placement.nodes_to_start;
  // A failed task must not cut the others' grace short, or replace the job's status.
  Command srun{{"srun", "--job-name=" + step_name, text("--nodes={}", nodes), "--export=ALL", "--kill-on-bad-exit=0",
                "--wait=0", "--overlap"},
               order.env};
  const auto value = [&](const char* name) { return value_of(order.env, name); };
  // Where GPUs go by task, one task would get a node's first alone.
  const bool gpus_go_by_task = !value("SLURM_GPUS_PER_TASK").empty() || contains(value("SLURM_TRES_PER_TASK"), "gpu");
  const auto each = parse_integer(value("SLURM_NTASKS_PER_NODE"));
  if (gpus_go_by_task && each) {
    srun.argv.push_back(text("--ntasks={}", *each * nodes));
  } else if (!gpus_go_by_task) {
    append(srun.argv, {text("--ntasks={}", nodes), "--ntasks-per-node=1", "--whole", "--cpu-bind=none"});
    for (const auto* name : {"SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK"}) srun.env.erase(name);
  }
  srun.argv.push_back(real_path("/proc/self/exe"));
  append(srun.argv, order.words);
  return srun;
}

Strings output_of(const Strings& argv, const Environment& env) {
  Helper program(argv, env);
  Strings lines;
  for (const auto deadline = Clock::now() + controller_time; auto line = program.next_line(deadline);)
    lines.push_back(*line);
  if (const auto complaint = program.last_words(); !complaint.empty()) log::warn(complaint);
  return lines;
}

// JOB.STEP; empty while it has not started.
std::string find_step(const std::string& name, const Environment& env) {
  for (const auto& line : output_of(
           {"squeue", "--steps", "--noheader", "--format=%i %j", "--jobs=" + value_of(env, "SLURM_JOB_ID")}, env)) {
    if (line.ends_with(" " + name)) return line.substr(0, line.find(' '));
  }
  return "";
}

}  // namespace

int start_with_srun(const StartOrder& order) {
  const SignalFd signals(with_child_signal(order.signals));
  const auto name = "gpulaunch-" + order.placement.run_id.substr(0, 8);
  log::info(text("starting {} with srun", counted(order.placement.nodes_to_start, "node")));
  // The kernel kills srun if we die, and srun's own helper then ends the step.
  const pid_t srun = spawn(srun_command(order, name));
  std::string step;
  int status = 0;
  while (::waitpid(srun, &status, WNOHANG) == 0) {
    wait_until_ready(signals.get(), POLLIN, never);
    const int signal = signals.next().value_or(SIGCHLD);
    if (signal == SIGCHLD) continue;
    if (step.empty()) step = find_step(name, order.env);
    // srun answers SIGTERM by killing its tasks outright, so it gets that only while it has none.
    if (!step.empty()) {
      output_of({"scancel", "--quiet", text("--signal={}", signal), step}, order.env);
    } else if (signal != SIGUSR1 && signal != SIGUSR2) {
      ::kill(srun, SIGTERM);
    }
  }
  return ExitStatus::from_wait(status).as_shell_status();
}

}  // namespace gpulaunch
