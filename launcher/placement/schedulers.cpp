#include "launcher/placement/schedulers.hpp"

#include "launcher/base/status.hpp"
#include "launcher/placement/host_list.hpp"

namespace gpulaunch {
namespace {

std::optional<int> number_in(const Environment& env, const char* name) {
  const auto number = parse_integer(value_of(env, name));
  return number && *number >= 0 && *number <= INT32_MAX ? std::optional(static_cast<int>(*number)) : std::nullopt;
}

// "2,1(x2)" is 2 on the first node and 1 on the next two.
int tasks_on_node(const std::string& layout, int node) {
  for (const auto& run : split_list(layout, ',')) {
    const auto parts = split_list(replace_all(replace_all(run, "(x", " "), ")", " "), ' ');
    node -= parts.size() > 1 ? static_cast<int>(parse_integer(parts[1]).value_or(1)) : 1;
    if (node < 0 && !parts.empty()) return static_cast<int>(parse_integer(parts.front()).value_or(1));
  }
  return 1;
}

// Before it had PET_ variables, Kubeflow's operator counted pods in these.
std::optional<Gang> older_kubeflow_gang(const Environment& env) {
  const auto pods = number_in(env, "WORLD_SIZE");
  const auto rank = number_in(env, "RANK");
  const auto master = value_of(env, "MASTER_ADDR");
  if (pods <= 1 || !rank || master.empty() || env.contains("LOCAL_RANK")) return std::nullopt;
  return Gang{pods, *pods, rank, master, rank == 0, number_in(env, "MASTER_PORT")};
}

}  // namespace

std::optional<Gang> slurm_gang(const Environment& env) {
  // The job's own list and counts are wrong for a step on part of it, and a batch script has those too.
  const auto tasks = number_in(env, "SLURM_STEP_NUM_TASKS");
  const auto hosts =
      tasks > 1 ? expand_host_list(value_of(env, "SLURM_STEP_NODELIST"), "SLURM_STEP_NODELIST") : Strings();
  if (hosts.empty()) return std::nullopt;
  const int node = number_in(env, "SLURM_NODEID").value_or(0);
  Gang gang{tasks, static_cast<int>(hosts.size()), number_in(env, "SLURM_PROCID"), hosts.front()};
  gang.on_host = {number_in(env, "SLURM_LOCALID").value_or(0),
                  tasks_on_node(value_of(env, "SLURM_STEP_TASKS_PER_NODE"), node)};
  gang.is_first = node == 0 && gang.on_host.index == 0;
  gang.run_id = text("{}.{}", value_of(env, "SLURM_JOB_ID"), value_of(env, "SLURM_STEP_ID"));
  gang.console = "srun " + gang.run_id;
  return gang;
}

std::optional<Gang> pod_gang(const Surroundings& here) {
  if (!here.env.contains("KUBERNETES_SERVICE_HOST")) return std::nullopt;
  if (auto gang = older_kubeflow_gang(here.env)) return gang;
  const auto index = number_in(here.env, "JOB_COMPLETION_INDEX");
  if (!index || here.qualified_name.empty()) return std::nullopt;
  // A pod of an Indexed Job is JOB-INDEX, and a JobSet's jobs are SET-NAME-REPLICA.
  const auto replica = number_in(here.env, "JOB_INDEX");
  const auto ending = replica ? text("-{}-{}", *replica, *index) : text("-{}", *index);
  if (!here.host.ends_with(ending)) return std::nullopt;
  Gang gang;
  gang.index = replica ? std::nullopt : index;
  gang.first_host = here.host.substr(0, here.host.size() - ending.size()) + (replica ? "-0-0" : "-0") +
                    here.qualified_name.substr(here.host.size());
  gang.is_first = gang.first_host == here.qualified_name;
  return gang;
}

int allocated_nodes(const Environment& env) {
  return env.contains("SLURM_JOB_ID") ? number_in(env, "SLURM_JOB_NUM_NODES").value_or(0) : 0;
}

std::string qualified_name(std::string_view etc_hosts, const std::string& host) {
  for (const auto& word : split_list(replace_all(replace_all(etc_hosts, "\t", " "), "\n", " "), ' ')) {
    if (word.starts_with(host + '.')) return word;
  }
  return "";
}

}  // namespace gpulaunch
