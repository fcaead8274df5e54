// Plans the Slurm step that gives each node one task, with all that the job has there.
#pragma once

#include <set>

#include "launcher/base/environment.hpp"
#include "launcher/model/placement.hpp"

namespace gpulaunch {

struct AllocatedNode {
  std::string name;
  int gpus = 0;
};

// A job has one, unless it is heterogeneous.
struct JobComponent {
  int size = 0;
  std::vector<AllocatedNode> nodes;  // empty where scontrol does not say
  bool gpus_go_by_node = true;       // and so by job, task or socket otherwise
};

// What the step's tasks are told.
struct StepHandover {
  Environment variables;  // the job's own, which srun would have taken for flags, or changes
  int usual_gpus = 0;     // on a node
  std::map<std::string, int> other_gpus;
  StarterNote starter;
  double made_at = 0;  // Slurm keeps its nodes' clocks together
};
GPULAUNCH_JSON(StepHandover, variables, usual_gpus, other_gpus, starter, made_at)

struct StepPlan {
  Strings options;
  Environment env;
  StepHandover handover;
};

// From the lines of `scontrol --details show job`.
std::vector<JobComponent> read_components(const Strings& lines, const Environment& env);
// Those that running steps hold, from lines of a step's id and its nodes.
std::set<std::string> read_busy_nodes(const Strings& lines);

StepPlan plan_step(std::vector<JobComponent> components, const std::set<std::string>& busy, int nodes,
                   const std::string& name, const Environment& env);

}  // namespace gpulaunch
