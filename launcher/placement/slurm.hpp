// What Slurm's variables say of a step and of its allocation. Every error is a UsageError.
#pragma once

#include "launcher/placement/schedulers.hpp"

namespace gpulaunch {

// Nothing outside a step of several tasks.
std::optional<Gang> slurm_gang(const Environment& env);
// A batch script and salloc's shell are in none.
bool is_in_slurm_step(const Environment& env);

// What ends the variables of each component of a heterogeneous job; one empty ending for any other job.
Strings component_suffixes(const Environment& env);
// 0 outside Slurm.
int allocated_nodes(const Environment& env);
// True in salloc's shell on a login machine.
bool is_outside_allocation(const LaunchContext& here);
// The allocation's nodes that are not in this step or, outside a step, are not this one.
Strings nodes_left_out(const LaunchContext& here);

}  // namespace gpulaunch
