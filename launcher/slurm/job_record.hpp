// What Slurm's commands say of a job and of nodes, and what follows from it. No I/O.
#pragma once

#include <optional>

#include "launcher/base/environment.hpp"

namespace gpulaunch {

// The value of NAME=VALUE among scontrol's words; empty without one.
std::string field_in(const std::string& line, const std::string& name);

// How often the job had been requeued, by anyone, when this allocation began.
std::int64_t slurm_restarts(const Environment& env);

struct SlurmJob {
  std::string id;  // that stands for this job alone, and for all of it
  std::string state;
  std::string reason;
  std::string partition;
  std::string excluded;  // a list of nodes
  bool names_its_nodes = false;
  bool is_batch = false;
  bool may_requeue = false;
  std::int64_t restarts = 0;
  std::int64_t nodes = 0;
  std::optional<double> limit_seconds;
  double run_seconds = 0;
  std::optional<double> preempted_at;
  std::optional<double> ends_at;
};

// From `scontrol --oneliner show job`, with times in seconds since the epoch.
std::optional<SlurmJob> read_slurm_job(const Strings& lines, const std::string& id);

// Why a job ended that another allocation could finish.
enum class Setback { planned_stop, signal, hardware };

struct RequeueRuling {
  bool requeues = false;
  std::string words;  // may be empty for a job that is not requeued
};
RequeueRuling rule_on_requeue(Setback setback, const SlurmJob& job, std::int64_t restarts, int most_requeues);

// Each line has a node's name, and then its host's.
inline constexpr const char* node_names_format = "--format=%N %n";
// Slurm's names for those of the hosts that it has.
Strings slurm_names_of(const Strings& hosts, const Strings& node_lines);
// Those hosts, as far as the partition's nodes can do without them and those already excluded.
Strings choose_exclusions(const SlurmJob& job, const Strings& hosts, const Strings& excluded,
                          const Strings& node_lines);

}  // namespace gpulaunch
