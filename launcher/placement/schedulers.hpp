// What Slurm and Kubernetes tell a process of its job.
#pragma once

#include "launcher/placement/placement.hpp"

namespace gpulaunch {

// This process is one of several that were started for a job.
struct Gang {
  std::optional<int> tasks;  // unknown to a pod of a Job
  int machines = 0;
  std::optional<int> index;
  std::string first_host;
  bool is_first = false;
  std::optional<int> port;
  std::string run_id;
  LocalNode on_host;
  std::string console;  // set when one command gathers the output of all
};

// Nothing outside a step of several tasks. Throws UsageError.
std::optional<Gang> slurm_gang(const Environment& env);
std::optional<Gang> pod_gang(const Surroundings& here);
// 0 outside Slurm.
int allocated_nodes(const Environment& env);

// From a pod's /etc/hosts; empty when it has no subdomain.
std::string qualified_name(std::string_view etc_hosts, const std::string& host);

}  // namespace gpulaunch
