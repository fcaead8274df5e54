// Counts the GPUs that libcuda does not show us: AMD's, and NVIDIA's where only the job's own torch can start CUDA.
#pragma once

#include "launcher/base/environment.hpp"
#include "launcher/base/json.hpp"

namespace gpulaunch {

// A GPU that a process sees, of any maker.
struct SeenGpu {
  std::string id;        // equal in every process of the machine
  std::string selector;  // its entry in the variable that picks GPUs
};
GPULAUNCH_JSON(SeenGpu, id, selector)

struct TorchGpusQuery {
  std::string python;
  bool is_rocm = false;
  bool may_import = false;  // torch, where nothing else is sure
};
GPULAUNCH_JSON(TorchGpusQuery, python, is_rocm, may_import)

struct TorchGpus {
  std::vector<SeenGpu> gpus;
  bool is_rocm = false;
  std::string problem;  // why the count is unknown
};
GPULAUNCH_JSON(TorchGpus, gpus, is_rocm, problem)

// For probes alone.
TorchGpus count_torch_gpus(const TorchGpusQuery& query, const Environment& env);
// What the variables list, with each selector as its own id.
std::vector<SeenGpu> listed_gpus(const Environment& env, bool is_rocm);

}  // namespace gpulaunch
