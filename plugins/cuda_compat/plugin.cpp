#include "plugins/cuda_compat/plugin.hpp"

#include "launcher/base/ranges.hpp"
#include "plugins/cuda_compat/driver.hpp"
#include "plugins/cuda_compat/repair.hpp"
#include "plugins/libraries/nccl.hpp"

namespace gpulaunch::cuda_compat {
namespace {

void find_framework(const PythonEnvironment& python, Stack& stack) {
  if (python.torch && !python.torch->cuda.empty()) {
    stack.framework = "torch " + python.torch->version;
    stack.cuda = python.torch->cuda;
    return;
  }
  constexpr std::string_view jax_plugin = "xla_cuda";
  for (const auto& directory : python.jax ? python.search_path : Strings()) {
    for (const auto& name : list_directory(fs::path(directory) / "jax_plugins")) {
      if (!name.starts_with(jax_plugin) || !stack.framework.empty()) continue;
      stack.framework = "JAX";
      stack.cuda = name.substr(jax_plugin.size());
    }
  }
}

void find_nccl(const PythonEnvironment& python, const Environment& env, Stack& stack) {
  const auto nccl = libraries::find_nccl(python, env);
  if (nccl.built_in) {
    stack.why_no_nccl = stack.framework + " has its NCCL built in, or has none";
  } else if (nccl.path.empty()) {
    stack.why_no_nccl = "no libnccl.so.2 was found";
  } else {
    stack.nccl = nccl.path;
  }
}

Reply prepare(const Request& request, const Exchange& /*exchange*/) {
  return request.job.sysroot.empty() ? repair_driver_path(request) : Reply();
}

Reply inspect(const Request& request, const Exchange& /*exchange*/) {
  const auto& inventory = request.inventory;
  const int version = inventory.driver.cuda_version;
  Stack stack{.libcuda = inventory.driver.library,
              .driver = inventory.nvidia.module_version,
              .driver_cuda = version > 0 ? text("{}.{}", version / 1000, version % 1000 / 10) : ""};
  find_framework(inventory.python, stack);
  find_nccl(inventory.python, request.env, stack);
  stack.needs_cuda = request.job.asked_for_gpus ||
                     (request.job.python && !stack.framework.empty() && job_is_offered_gpus(inventory, request.env));
  Reply reply{.findings = judge_driver(inventory, request.env, stack), .facts = stack};
  if (!inventory.gpus.empty() && inventory.python.torch && stack.framework.empty()) {
    reply.findings.push_back(
        {"cuda_compat.torch_without_cuda", Severity::note,
         text("torch {} was built without CUDA, so it cannot use the GPUs", inventory.python.torch->version)});
  }
  return reply;
}

Reply decide(const Request& request) {
  const auto facts = request.nodes.front().facts.find("cuda_compat");
  if (request.phase != Phase::choose || facts == request.nodes.front().facts.end() || facts->second.is_null())
    return {};
  const auto stack = facts->second.get<Stack>();
  Reply reply{.details = stack};
  if (!request.inventory.gpus.empty() && !stack.driver_cuda.empty()) {
    reply.summary = text("driver {}for CUDA {}{}", stack.driver.empty() ? "" : stack.driver + " ", stack.driver_cuda,
                         stack.framework.empty()
                             ? ""
                             : text("; {} needs CUDA {}", stack.framework, stack.cuda.substr(0, stack.cuda.find('.'))));
  }
  return reply;
}

}  // namespace

BuiltinPlugin plugin() {
  return {"cuda_compat",
          {{.hook = Hook::prepare, .in_probe = prepare},
           {.hook = Hook::inspect, .in_probe = inspect},
           {.hook = Hook::decide, .pure = decide}}};
}

}  // namespace gpulaunch::cuda_compat
