#pragma once

#include <string>

#include "launcher/sdk/hooks.hpp"

namespace gpulaunch {

// The cuda_compat plugin's facts about a node. Later plugins read them.
struct Stack {
  std::string framework;    // "torch 2.11.0+cu130"; empty when no CUDA framework was found
  std::string cuda;         // that the framework was built for
  std::string module;       // "torch" or "jax": the one that the job is taken to use, whatever it was built for
  bool needs_cuda = false;  // the job is known to use this node's GPUs
  bool has_gpu = false;
  std::string libcuda;
  std::string driver;  // the kernel module's version
  std::string driver_cuda;
  std::string nccl;  // the file that the job will load
  std::string why_no_nccl;
  std::string nccl_version;
  std::string cudnn;
  bool is_read = false;     // the Python environment
  bool is_checked = false;  // its extensions too
  std::string torch;
  std::string torch_abi;
  std::string jax;
  std::map<std::string, std::string> extensions;  // versions by package
  Strings modules;                                // the extensions' own
  std::vector<Change> repairs;
};
GPULAUNCH_JSON(Stack, framework, cuda, module, needs_cuda, has_gpu, libcuda, driver, driver_cuda, nccl, why_no_nccl,
               nccl_version, cudnn, is_read, is_checked, torch, torch_abi, jax, extensions, modules, repairs)

// Null, or an empty one, where the plugin did not run or broke.
const Stack* find_stack(const NodeInfo& node);
const Stack& stack_of(const NodeInfo& node);
// The request's, once the stack's repairs are made.
Environment repaired_environment(const Request& request);
// With only `framework`, `cuda` and `module` filled in. For probes alone.
Stack find_framework(const PythonEnvironment& python);
// The same, and after it the other framework, where both are built for CUDA.
std::vector<Stack> find_frameworks(PythonEnvironment python);
// The request as the job's framework sees it: its libraries are the ones to follow, and only its GPUs are listed.
Request narrowed_to_job(Request request, const Stack& stack);

}  // namespace gpulaunch
