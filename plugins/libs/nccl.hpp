// The NCCL that a job will load. For probes alone.
#pragma once

#include "launcher/sdk/values.hpp"
#include "plugins/libs/loader.hpp"

namespace gpulaunch::libraries {

struct JobNccl {
  std::string path;
  bool built_in = false;  // `path` is torch's own library, which has no NCCL that we can call
};

JobNccl find_nccl(const PythonEnvironment& python, const Environment& env);

// As ncclGetVersion gives it from 2.9 on.
constexpr int nccl_release(int major, int minor, int patch) { return major * 10000 + minor * 100 + patch; }
// 0 when it does not say.
int read_nccl_release(const JobNccl& nccl);
std::string nccl_release_text(int release);
// ncclGetVersion had three digits fewer up to 2.8.
int nccl_release_of_code(int code);

}  // namespace gpulaunch::libraries
