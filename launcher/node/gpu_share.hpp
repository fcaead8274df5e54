// Who gets which of a machine's GPUs, when several nodes of a job run on it.
#pragma once

#include <optional>
#include <vector>

#include "launcher/base/text.hpp"
#include "launcher/model/placement.hpp"

namespace gpulaunch {

// GPUs are given as places in the list that this process sees.
struct GpuShare {
  std::vector<int> own;
  std::vector<int> unclaimed;  // by any node of the machine; told to the first alone
  bool hides_others = false;   // the workers are to see only their own
  int other_users = 0;         // where there are too few: the most other nodes that have this one too
  // Set where all the machine's workers see the same GPUs, and so count as one node.
  LocalNode neighbours;
  int first_gpu = 0;
};

// An equal run for each node; with too few, one that other nodes have too.
GpuShare share_among_nodes(int gpus, LocalNode node);
// `views` has the ids of the GPUs that each task sees. Without a count of workers, every GPU goes to exactly one task.
// With `keep_apart`, tasks never count as one node.
GpuShare share_among_tasks(const std::vector<Strings>& views, int task, std::optional<int> workers, bool keep_apart);

}  // namespace gpulaunch
