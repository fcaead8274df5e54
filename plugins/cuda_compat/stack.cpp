#include "plugins/cuda_compat/stack.hpp"

#include "plugins/libraries/frameworks.hpp"

namespace gpulaunch::cuda_compat {

std::optional<Stack> stack_of(const NodeInfo& node) {
  return node.facts.contains("cuda_compat") ? node.facts.at("cuda_compat").get<std::optional<Stack>>() : std::nullopt;
}

Stack find_framework(const PythonEnvironment& python) {
  if (python.torch && !python.torch->cuda.empty()) return {"torch " + python.torch->version, python.torch->cuda};
  const auto plugin = libraries::jax_cuda_plugin(python).filename().string();
  return plugin.empty() ? Stack() : Stack{"JAX", plugin.substr(std::string_view("xla_cuda").size())};
}

}  // namespace gpulaunch::cuda_compat
