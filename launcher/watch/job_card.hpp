// The node that hosts a job leaves its address and token in its private directory, for the same user's gpulaunch
// status.
#pragma once

#include "launcher/base/files.hpp"
#include "launcher/base/json.hpp"
#include "launcher/report/log.hpp"

namespace gpulaunch {

inline constexpr const char* scratch_prefix = "gpulaunch-";
inline constexpr const char* job_card_name = "job.json";

struct JobCard {
  std::string host = "127.0.0.1";
  int port = 0;
  std::string token;
  std::string run_id;
};
GPULAUNCH_JSON(JobCard, host, port, token, run_id)

inline void leave_job_card(const fs::path& directory, const JobCard& card) {
  try {
    if (!directory.empty()) replace_file(directory / job_card_name, dump_json(card));
  } catch (const std::system_error& error) {
    log::debug(text("gpulaunch status will not find this job by itself: {}", error.what()));
  }
}

}  // namespace gpulaunch
