#include "plugins/libs/stack.hpp"

#include "launcher/sdk/values.hpp"
#include "plugins/libs/frameworks.hpp"

namespace gpulaunch {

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
  if (libraries::uses_jax(python)) {
    const auto plugin = libraries::jax_cuda_plugin(python).filename().string();
    return plugin.empty() ? Stack{.module = "jax"}
                          : Stack{"JAX", plugin.substr(std::string_view("xla_cuda").size()), "jax"};
  }
  if (!python.torch) return {};
  return {python.torch->cuda.empty() ? "" : "torch " + python.torch->version, python.torch->cuda, "torch"};
}

std::vector<Stack> find_frameworks(PythonEnvironment python) {
  std::vector<Stack> found{find_framework(python)};
  python.prefers_jax = !python.prefers_jax;
  auto other = find_framework(python);
  if (other.module != found.front().module && !other.cuda.empty() && !found.front().cuda.empty())
    found.push_back(std::move(other));
  return found;
}

Request narrowed_to_job(Request request, const Stack& stack) {
  if (!stack.module.empty()) request.inventory.python.prefers_jax = stack.module == "jax";
  auto& gpus = request.inventory.gpus;
  // Worker i is taken to use GPU i, but a lone JAX process uses all that it sees, unless it is given a list.
  if (request.node.workers != 1 || stack.framework != "JAX" || !request.job.python) {
    gpus.resize(std::min<std::size_t>(request.node.workers, gpus.size()));
  } else if (const auto listed = split_list(value_of(request.env, "JAX_LOCAL_DEVICE_IDS"), ','); !listed.empty()) {
    std::erase_if(gpus, [&](const Gpu& gpu) { return !has(listed, std::to_string(gpu.ordinal)); });
  }
  return request;
}

}  // namespace gpulaunch
