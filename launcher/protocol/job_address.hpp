// The node that hosts a job leaves its address and token in its private directory, for the same user's gpulaunch
// status.
#pragma once

#include "launcher/base/files.hpp"
#include "launcher/base/json.hpp"
#include "launcher/base/log.hpp"

namespace gpulaunch {

inline constexpr const char* scratch_prefix = "gpulaunch-";
inline constexpr const char* job_address_file = "job.json";

struct JobAddress {
  std::string host = "127.0.0.1";
  int port = 0;
  std::string token;
  std::string run_id;
  std::string slurm_job;
};
GPULAUNCH_JSON(JobAddress, host, port, token, run_id, slurm_job)

inline void save_job_address(const fs::path& directory, const JobAddress& job) {
  try {
    if (!directory.empty()) replace_file(directory / job_address_file, dump_json(job));
  } catch (const std::system_error& error) {
    log::debug(text("gpulaunch status will not find this job by itself: {}", error.what()));
  }
}

}  // namespace gpulaunch
