// What `import torch` and JAX's CUDA plugin load, in their order. Each opens some of NVIDIA's wheels by path first, and
// which ones changes between releases, so that is read from its own source.
#pragma once

#include "launcher/sdk/values.hpp"
#include "plugins/libs/link_map.hpp"

namespace gpulaunch::libraries {

// The directory of jax_plugins/xla_cudaNN; empty without one.
fs::path jax_cuda_plugin(const PythonEnvironment& python);
// Whether the job is taken to use JAX and not torch. A build for GPUs comes first, and then `prefers_jax` decides.
bool uses_jax(const PythonEnvironment& python);
// The first library of an NVIDIA wheel whose name matches; empty without one.
fs::path find_in_wheels(const PythonEnvironment& python, const std::string& pattern);

LinkMap load_torch(Loader& loader, const PythonEnvironment& python, const Environment& env);
// JAX's CUDA plugin if the job uses that, or else whatever torch there is.
LinkMap load_framework(Loader& loader, const PythonEnvironment& python, const Environment& env);

}  // namespace gpulaunch::libraries
