#include <poll.h>
#include <sys/wait.h>

#include <csignal>

#include "launcher/base/files.hpp"
#include "launcher/base/log.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/base/status.hpp"
#include "launcher/net/connect.hpp"
#include "launcher/placement/slurm.hpp"
#include "launcher/placement/starters.hpp"
#include "launcher/placement/step.hpp"
#include "launcher/process/signal_fd.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/slurm/controller.hpp"

namespace gpulaunch {
namespace {

constexpr auto step_ending_time = 15s;
constexpr const char* handover_variable = "GPULAUNCH_INTERNAL_STEP";

// One for each component.
Strings job_ids(const Environment& env) {
  return collect(component_suffixes(env),
                 [&](const std::string& suffix) { return value_of(env, "SLURM_JOB_ID" + suffix); });
}

// Each line has a step's JOB.STEP, and then that field of squeue's.
Strings list_steps(const std::string& field, const Environment& env) {
  return output_of_slurm(
      {"squeue", "--steps", "--noheader", "--format=%i " + field, "--jobs=" + join(job_ids(env), ",")}, env);
}

// Its JOB.STEP in each component; empty while it has not started.
Strings find_step(const std::string& name, const Environment& env) {
  Strings ids;
  for (const auto& line : list_steps("%j", env)) {
    if (line.ends_with(" " + name)) ids.push_back(line.substr(0, line.find(' ')));
  }
  return ids;
}

Command srun_command(const StartOrder& order, const std::string& step_name, int server_port) {
  const auto job = output_of_slurm({"scontrol", "--details", "show", "job", job_ids(order.env).front()}, order.env);
  auto step = plan_step(read_components(job, order.env), read_busy_nodes(list_steps("%N", order.env)),
                        order.placement.nodes_to_start, step_name, order.env);
  Command srun{{"srun"}, std::move(step.env)};
  step.handover.starter = {to_seconds(Clock::now() - order.launched), value_of(order.env, "SLURMD_NODENAME"),
                           server_port};
  step.handover.made_at = seconds_since_epoch();
  // Or a node's failure would end the step.
  if (order.placement.can_lose_a_node()) srun.argv.emplace_back("--no-kill");
  srun.env[handover_variable] = dump_json(step.handover);
  append(srun.argv, step.options);
  srun.argv.push_back(real_path("/proc/self/exe"));
  append(srun.argv, order.words);
  log::debug(join(srun.argv, " "));
  return srun;
}

}  // namespace

std::optional<StepTakeover> take_over_from_srun(Environment& env) {
  const auto given = env.extract(handover_variable);
  if (given.empty()) return std::nullopt;
  auto handover = parse_json(given.mapped()).get<StepHandover>();
  for (const auto& [name, value] : handover.variables) env[name] = value;
  const auto other = handover.other_gpus.find(value_of(env, "SLURMD_NODENAME"));
  handover.starter.age_seconds += std::max(seconds_since_epoch() - handover.made_at, 0.0);
  return StepTakeover{other == handover.other_gpus.end() ? handover.usual_gpus : other->second, handover.starter};
}

std::string locate_slurm_node(const std::string& node, const Environment& env) {
  const auto host = host_name();
  const auto own_node = value_of(env, "SLURMD_NODENAME");
  const bool names_are_hosts = own_node.empty() || own_node == host || host.starts_with(own_node + '.');
  if ((names_are_hosts && node == own_node) || !look_up_host(node).empty()) return node;
  if (auto address = field_in(join(output_of_slurm({"scontrol", "show", "node", node}, env), " "), "NodeAddr");
      !address.empty())
    return address;
  // A name server may only be slow to learn it.
  if (names_are_hosts) return node;
  throw LaunchError(
      exit_status::job_broken,
      text("Slurm's node name {} is no host name, and scontrol cannot be asked for its address. Add --rdzv-endpoint {}",
           node, node == own_node ? host_and_port(host, default_rendezvous_port) : "HOST:PORT, with that node's host"));
}

int start_with_srun(const StartOrder& order) {
  const SignalFd signals(with_child_signal(order.signals.all()));
  const auto name = "gpulaunch-" + order.placement.run_id.substr(0, 8);
  log::info(text("starting {} with srun", counted(order.placement.nodes_to_start, "node")));
  const auto server = host_server(order);
  // The kernel kills srun if we die, and srun's own helper then ends the step.
  const pid_t srun = spawn(srun_command(order, name, server ? server->port() : 0));
  Strings step;
  int status = 0;
  auto stop = order.signals;
  auto deadline = never;
  while (::waitpid(srun, &status, WNOHANG) == 0) {
    if (!wait_until_ready(signals.get(), POLLIN, deadline)) return exit_status::from_signal(stop.first());
    const int signal = signals.next().value_or(SIGCHLD);
    if (signal == SIGCHLD) continue;
    // srun outlasts its tasks when nobody reads its output, or the controller does not answer.
    if (stop.hear(signal)) deadline = std::min(deadline, Clock::now() + stop.grace() + step_ending_time);
    if (step.empty()) step = find_step(name, order.env);
    // srun answers SIGTERM by killing its tasks outright, so it gets that only while it has none.
    if (!step.empty()) {
      for (const auto& id : step) output_of_slurm({"scancel", "--quiet", text("--signal={}", signal), id}, order.env);
    } else if (signal != SIGUSR1 && signal != SIGUSR2) {
      ::kill(srun, SIGTERM);
    }
  }
  // srun's is its tasks' highest, and so that of a node that the job has outlived.
  return (server ? server->job_status() : std::nullopt).value_or(ExitStatus::from_wait(status).as_shell_status());
}

}  // namespace gpulaunch
