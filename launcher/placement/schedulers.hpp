// What schedulers tell a process of its job.
#pragma once

#include "launcher/placement/place.hpp"

namespace gpulaunch {

// This process is one of several that were started for a job.
struct Gang {
  std::optional<int> tasks;  // unknown to a pod of a Job
  int machines = 0;
  std::optional<int> index;
  std::string first_host;  // empty where the user has to name it
  bool is_first = false;
  std::optional<int> port;
  std::string run_id;
  LocalNode on_host;
  std::string console;       // set when one command gathers the output of all
  bool needs_count = false;  // without one from the user, this may be one run of a sweep
  bool index_is_rank = false;
};

// Nothing where the variable is no whole number from 0 up.
std::optional<int> number_in(const Environment& env, const std::string& name);

// Every scheduler but Slurm. Nothing where this process was started alone.
std::optional<Gang> scheduled_gang(const RendezvousSettings& settings, const LaunchContext& here);

// A sign that a scheduler gave this job more than this process, where no gang can be made of it.
struct ClusterSign {
  std::string what;
  std::string cure;  // besides an endpoint; may be empty
  bool may_be_a_sweep = false;
};
std::optional<ClusterSign> sign_of_other_processes(const LaunchContext& here);

// From a pod's /etc/hosts, or its host name; empty when it has no subdomain.
std::string qualified_name(std::string_view etc_hosts, const std::string& host);

}  // namespace gpulaunch
