// Decides a job's Placement from the flags and from what schedulers say. No I/O.
#pragma once

#include <optional>
#include <string>

#include "launcher/base/environment.hpp"
#include "launcher/model/placement.hpp"
#include "launcher/placement/host_list.hpp"

namespace gpulaunch {

// What a node that was started over ssh is told.
struct SshNode {
  int index = 0;
  int count = 1;
  std::string first_host;
  std::string run_id;
  std::optional<int> slots;
  StarterNote starter;
  std::string results_mark;  // where a Python program waits for them
};
GPULAUNCH_JSON(SshNode, index, count, first_host, run_id, slots, starter, results_mark)

struct LaunchContext {
  Environment env;
  std::string host;
  std::string qualified_name;  // of a pod
  Strings own_addresses;
  std::string sagemaker_resources;         // the text of its resourceconfig.json
  std::optional<std::string> batch_hosts;  // that of PBS's or LSF's file
  std::optional<int> gpus_owed;            // set in a step that we started: the allocation's GPUs on this node
  std::vector<ListedHost> hosts;
  std::optional<SshNode> over_ssh;
  StarterNote starter;
  std::string stderr_id;
  bool is_init = false;  // PID 1
  std::string fresh_id;  // for a job that needs a name of its own
};

// Below the kernel's own range, and apart from torchrun's. Another job may have the first, so there are several.
std::vector<int> ports_for(const std::string& run_id);

// Throws UsageError.
Placement place(Mode mode, const RendezvousSettings& rendezvous, const LaunchContext& here);

}  // namespace gpulaunch
