#include "launcher/placement/step.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/placement/slurm.hpp"
#include "launcher/slurm/job_record.hpp"

namespace gpulaunch {
namespace {

// "gpu:a100:2(IDX:0,3),gpu:1(IDX:4),nic:1(IDX:0)" has three.
int count_gpus_in(const std::string& gres) {
  std::int64_t gpus = 0;
  for (const auto& item : split_list(gres, ',')) {
    const auto parts = split(item.substr(0, item.find('(')), ':');
    if (parts.size() > 1 && parts.front() == "gpu") gpus += parse_integer(parts.back()).value_or(0);
  }
  return static_cast<int>(gpus);
}

void read_job_line(const std::string& line, JobComponent& component) {
  for (const auto* count : {"TresPerJob", "TresPerTask", "TresPerSocket"}) {
    if (contains(field_in(line, count), "gpu")) component.gpus_go_by_node = false;
  }
  if (!trim(line).starts_with("Nodes=")) return;
  for (const auto& name : expand_host_list(field_in(line, "Nodes"), "scontrol show job"))
    component.nodes.push_back({name, count_gpus_in(field_in(line, "GRES"))});
}

// Cuts the components down to that many nodes in all, giving up those with the fewest GPUs first.
void keep_best_nodes(std::vector<JobComponent>& components, int wanted) {
  const auto fewest = [](const JobComponent* part) { return part->nodes.empty() ? 0 : part->nodes.back().gpus; };
  int excess = -wanted;
  for (auto& component : components) {
    std::ranges::stable_sort(component.nodes, std::greater(), &AllocatedNode::gpus);
    excess += component.size;
  }
  for (; excess > 0; --excess) {
    JobComponent* poorest = nullptr;
    for (auto& component : components) {
      if (component.size > 0 && (poorest == nullptr || fewest(&component) <= fewest(poorest))) poorest = &component;
    }
    --poorest->size;
    if (!poorest->nodes.empty()) poorest->nodes.pop_back();
  }
}

void hide_from_srun(const Strings& names, const std::string& suffix, StepPlan& plan) {
  for (const auto& name : names) {
    plan.handover.variables.insert(plan.env.extract(name));
    plan.handover.variables.insert(plan.env.extract(name + suffix));
  }
}

bool has_equal_nodes(const JobComponent& component) {
  return std::ranges::all_of(component.nodes,
                             [&](const auto& node) { return node.gpus == component.nodes.front().gpus; });
}

// A step inherits the job's counts. Those are too large for a part of it, and with one task give a node too few.
void ask_for_gpus(const JobComponent& part, bool any_nodes_will_do, const std::string& suffix, StepPlan& plan) {
  if (part.gpus_go_by_node) return;
  hide_from_srun({"SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_SOCKET", "SLURM_GPUS_PER_TASK"}, suffix, plan);
  int total = 0;
  for (const auto& node : part.nodes) total += node.gpus;
  plan.options.push_back(has_equal_nodes(part) ? text("--gres=gpu:{}", total / part.size) : text("--gpus={}", total));
  if (!any_nodes_will_do) plan.options.push_back("--nodelist=" + join(collect(part.nodes, &AllocatedNode::name), ","));
}

void plan_tasks(const JobComponent& whole, const JobComponent& part, const std::string& suffix, StepPlan& plan) {
  const auto value = [&](const std::string& name) { return value_of(plan.env, name + suffix); };
  const bool gpus_go_by_task = !value("SLURM_GPUS_PER_TASK").empty() || contains(value("SLURM_TRES_PER_TASK"), "gpu");
  // Without a count to ask for, one task would get a node's first GPU alone.
  if (whole.nodes.empty() && gpus_go_by_task) {
    if (const auto each = parse_integer(value("SLURM_NTASKS_PER_NODE")))
      plan.options.push_back(text("--ntasks={}", *each * part.size));
    return;
  }
  append(plan.options, {text("--ntasks={}", part.size), "--ntasks-per-node=1", "--whole", "--cpu-bind=none"});
  hide_from_srun({"SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_NTASKS_PER_GPU",
                  "SLURM_NTASKS_PER_TRES", "SLURM_GPU_BIND", "SLURM_TRES_BIND"},
                 suffix, plan);
  if (!whole.nodes.empty()) ask_for_gpus(part, part.size == whole.size || has_equal_nodes(whole), suffix, plan);
}

// Slurm can give an overlapping step fewer GPUs than it asks for, so that is for a step that would otherwise wait.
bool must_overlap(const JobComponent& whole, const JobComponent& part, const std::set<std::string>& busy) {
  const bool has_no_gpus = !whole.nodes.empty() && std::ranges::max(collect(whole.nodes, &AllocatedNode::gpus)) == 0;
  const auto& candidates = has_equal_nodes(whole) ? whole.nodes : part.nodes;
  const auto taken = std::ranges::count_if(candidates, [&](const auto& node) { return busy.contains(node.name); });
  return has_no_gpus || (taken > 0 && std::ssize(candidates) - taken < part.size);
}

}  // namespace

std::vector<JobComponent> read_components(const Strings& lines, const Environment& env) {
  std::vector<JobComponent> components;
  for (const auto& suffix : component_suffixes(env)) {
    auto& component = components.emplace_back();
    component.size = number_in(env, "SLURM_JOB_NUM_NODES" + suffix).value_or(0);
    // The id of a job array also stands for its other jobs.
    bool is_ours = false;
    for (const auto& line : lines) {
      if (line.starts_with("JobId=")) is_ours = field_in(line, "JobId") == value_of(env, "SLURM_JOB_ID" + suffix);
      if (is_ours) read_job_line(line, component);
    }
    if (std::ssize(component.nodes) != component.size) component.nodes.clear();
  }
  return components;
}

std::set<std::string> read_busy_nodes(const Strings& lines) {
  std::set<std::string> busy;
  for (const auto& line : lines) {
    const auto words = split_list(line, ' ');
    // The batch, extern and interactive steps hold nothing.
    if (words.size() != 2 || std::isdigit(static_cast<unsigned char>(words.front().back())) == 0) continue;
    for (auto& name : expand_host_list(words.back(), "squeue")) busy.insert(std::move(name));
  }
  return busy;
}

StepPlan plan_step(std::vector<JobComponent> components, const std::set<std::string>& busy, int nodes,
                   const std::string& name, const Environment& env) {
  const auto wholes = components;
  keep_best_nodes(components, nodes);
  const auto suffixes = component_suffixes(env);
  StepPlan plan;
  plan.env = env;
  auto& handover = plan.handover;
  // srun exports the step's name as the job's.
  if (const auto job_name = lookup(env, "SLURM_JOB_NAME" + suffixes.front()))
    handover.variables["SLURM_JOB_NAME"] = *job_name;
  if (!wholes.front().nodes.empty()) handover.usual_gpus = wholes.front().nodes.front().gpus;
  for (std::size_t group = 0; group < components.size(); ++group) {
    const auto& part = components[group];
    for (const auto& node : wholes[group].nodes) {
      if (node.gpus != handover.usual_gpus) handover.other_gpus[node.name] = node.gpus;
    }
    if (part.size == 0) continue;
    if (!plan.options.empty()) plan.options.emplace_back(":");
    if (!suffixes[group].empty()) plan.options.push_back(text("--het-group={}", group));
    // A failed task must not cut the others' grace short, or replace the job's status.
    append(plan.options,
           {"--job-name=" + name, text("--nodes={}", part.size), "--export=ALL", "--kill-on-bad-exit=0", "--wait=0"});
    if (is_in_slurm_step(env) || must_overlap(wholes[group], part, busy)) plan.options.emplace_back("--overlap");
    plan_tasks(wholes[group], part, suffixes[group], plan);
  }
  return plan;
}

}  // namespace gpulaunch
