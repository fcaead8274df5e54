#include "plugins/cuda_compat/stack.hpp"

#include "plugins/libraries/frameworks.hpp"

namespace gpulaunch::cuda_compat {

const Stack* find_stack(const NodeInfo& node) { return node.facts.read<Stack>("cuda_compat"); }

const Stack& stack_of(const NodeInfo& node) {
  static const Stack unknown{.why_no_nccl = "without cuda_compat, the job's NCCL is unknown"};
  const auto* stack = find_stack(node);
  return stack != nullptr ? *stack : unknown;
}

Environment repaired_environment(const Request& request) {
  Variables repaired(request.env);
  for (const auto& change : stack_of(request.node).repairs) repaired.apply("cuda_compat", change, request.inventory);
  return repaired.env();
}

Stack find_framework(const PythonEnvironment& python) {
  if (python.torch && !python.torch->cuda.empty()) return {"torch " + python.torch->version, python.torch->cuda};
  const auto plugin = libraries::jax_cuda_plugin(python).filename().string();
  return plugin.empty() ? Stack() : Stack{"JAX", plugin.substr(std::string_view("xla_cuda").size())};
}

}  // namespace gpulaunch::cuda_compat
