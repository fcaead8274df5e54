#include "launcher/placement/slurm.hpp"

#include <set>

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"

namespace gpulaunch {
namespace {

Strings hosts_in(const Environment& env, const std::string& name) {
  return expand_host_list(value_of(env, name), name);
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

Strings allocated_names(const Environment& env) {
  Strings names;
  for (const auto& suffix : component_suffixes(env)) append(names, hosts_in(env, "SLURM_JOB_NODELIST" + suffix));
  return names;
}

std::string own_node_name(const LaunchContext& here) {
  return lookup(here.env, "SLURMD_NODENAME").value_or(here.host.substr(0, here.host.find('.')));
}

}  // namespace

std::optional<Gang> slurm_gang(const Environment& env) {
  // The job's own list and counts are wrong for a step on part of it, and a batch script has those too.
  const auto tasks = number_in(env, "SLURM_STEP_NUM_TASKS");
  const auto hosts = tasks > 1 ? hosts_in(env, "SLURM_STEP_NODELIST") : Strings();
  if (hosts.empty()) return std::nullopt;
  // In a heterogeneous step the lists go by name, and SLURM_NODEID by component.
  const auto named = std::ranges::find(hosts, value_of(env, "SLURMD_NODENAME"));
  const int node =
      named != hosts.end() ? static_cast<int>(named - hosts.begin()) : number_in(env, "SLURM_NODEID").value_or(0);
  Gang gang{tasks, static_cast<int>(hosts.size()), number_in(env, "SLURM_PROCID"), hosts.front()};
  const auto layout = value_of(env, "SLURM_STEP_TASKS_PER_NODE");
  gang.on_host = {number_in(env, "SLURM_LOCALID").value_or(0), tasks_on_node(layout, node)};
  if (gang.on_host.index >= gang.on_host.count || gang.on_host.count > tasks) {
    throw UsageError(
        text("SLURM_LOCALID is {}, which does not fit SLURM_STEP_TASKS_PER_NODE '{}'. Start one task on "
             "each node, with srun --ntasks-per-node=1",
             gang.on_host.index, layout));
  }
  gang.is_first = node == 0 && gang.on_host.index == 0;
  gang.run_id = text("{}.{}", value_of(env, "SLURM_JOB_ID"), value_of(env, "SLURM_STEP_ID"));
  gang.console = "srun " + gang.run_id;
  gang.index_is_rank = value_of(env, "SLURM_DISTRIBUTION").starts_with("arbitrary");
  return gang;
}

// The interactive step, which holds nothing, has an id beyond an int.
bool is_in_slurm_step(const Environment& env) { return number_in(env, "SLURM_STEP_ID").has_value(); }

Strings component_suffixes(const Environment& env) {
  Strings suffixes;
  while (env.contains(text("SLURM_JOB_NUM_NODES_HET_GROUP_{}", suffixes.size())))
    suffixes.push_back(text("_HET_GROUP_{}", suffixes.size()));
  return suffixes.empty() ? Strings(1) : suffixes;
}

int allocated_nodes(const Environment& env) {
  std::int64_t nodes = 0;
  for (const auto& suffix : component_suffixes(env)) {
    if (env.contains("SLURM_JOB_ID" + suffix)) nodes += number_in(env, "SLURM_JOB_NUM_NODES" + suffix).value_or(0);
  }
  return static_cast<int>(std::min<std::int64_t>(nodes, INT32_MAX));
}

bool is_outside_allocation(const LaunchContext& here) {
  const auto names = allocated_names(here.env);
  return !names.empty() && !here.env.contains("SLURMD_NODENAME") && !has(names, own_node_name(here));
}

Strings nodes_left_out(const LaunchContext& here) {
  const auto used =
      is_in_slurm_step(here.env) ? hosts_in(here.env, "SLURM_STEP_NODELIST") : Strings(1, own_node_name(here));
  auto names = allocated_names(here.env);
  std::erase_if(names, [taken = std::set(used.begin(), used.end())](const auto& name) { return taken.contains(name); });
  return names;
}

}  // namespace gpulaunch
