// Asks Slurm's controller, through its commands.
#pragma once

#include "launcher/process/call.hpp"
#include "launcher/slurm/job_record.hpp"

namespace gpulaunch {

// The lines that the command prints; none where it is not on the PATH. Blocks, so it is not for an agent.
Strings output_of_slurm(const Strings& argv, const Environment& env);

// For an agent, about the job that it runs in.
class SlurmController {
 public:
  SlurmController(Loop& loop, Reaper& reaper, Environment env);

  // Empty outside Slurm.
  [[nodiscard]] std::string job_id() const { return value_of(env_, "SLURM_JOB_ID"); }
  [[nodiscard]] std::int64_t restarts() const { return slurm_restarts(env_); }
  // Of the last command that failed.
  [[nodiscard]] const std::string& trouble() const { return trouble_; }

  Async<std::optional<SlurmJob>> read_job();
  // Slurm's names for those of the hosts that the job can do without.
  Async<Strings> find_exclusions(SlurmJob job, Strings hosts);
  // False when either part failed.
  Async<bool> requeue(SlurmJob job, Strings exclusions);

 private:
  Async<std::optional<Strings>> run(Strings argv);

  Loop& loop_;
  Reaper& reaper_;
  Environment env_;
  std::string trouble_;
};

}  // namespace gpulaunch
