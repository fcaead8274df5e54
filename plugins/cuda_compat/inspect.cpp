#include "plugins/cuda_compat/inspect.hpp"

#include "launcher/base/ranges.hpp"
#include "plugins/cuda_compat/driver.hpp"
#include "plugins/cuda_compat/extensions.hpp"
#include "plugins/cuda_compat/gpu_code.hpp"
#include "plugins/cuda_compat/rules.hpp"
#include "plugins/cuda_compat/runtime.hpp"
#include "plugins/libraries/nccl.hpp"

namespace gpulaunch::cuda_compat {
namespace {

Stack describe_driver(const Request& request) {
  const auto& inventory = request.inventory;
  auto stack = find_framework(inventory.python);
  stack.libcuda = inventory.driver.library;
  stack.driver = inventory.nvidia.module_version;
  if (inventory.driver.cuda_version > 0) stack.driver_cuda = cuda_version_text(inventory.driver.cuda_version);
  stack.has_gpu = job_is_offered_gpus(inventory, request.env);
  stack.needs_cuda = request.job.asked_for_gpus || (request.job.python && !stack.framework.empty() && stack.has_gpu);
  stack.is_read = !inventory.python.search_path.empty();
  if (inventory.python.torch) stack.torch = inventory.python.torch->version;
  return stack;
}

void describe_nccl(const PythonEnvironment& python, const Environment& env, Stack& stack) {
  const auto nccl = libraries::find_nccl(python, env);
  if (nccl.built_in) {
    stack.why_no_nccl = stack.framework + " has its NCCL built in, or has none";
  } else if (nccl.path.empty()) {
    stack.why_no_nccl = "no libnccl.so.2 was found";
  } else {
    stack.nccl = nccl.path;
  }
  if (stack.framework.empty() && !stack.has_gpu) return;
  if (const int release = libraries::read_nccl_release(nccl); release > 0)
    stack.nccl_version = libraries::nccl_release_text(release);
}

void check_packages(const Survey& survey, const Environment& env, Stack& stack, Findings& findings) {
  const auto& inventory = survey.request.inventory;
  const auto& torch = inventory.python.torch;
  if (torch && !is_too_old(inventory.driver.cuda_version, torch->cuda)) {
    if (auto finding = check_torch_code(*torch, inventory.gpus, inventory.driver.cuda_version, survey.severity()))
      findings.push_back(*finding);
  }
  auto extensions = check_extensions(survey, env);
  append(findings, extensions.findings);
  append(findings, apply_rules(load_rules(survey.request.job), survey.installed, inventory.python));
  stack.is_checked = true;
  stack.torch_abi = extensions.torch_abi;
  stack.extensions = std::move(extensions.versions);
  stack.modules = std::move(extensions.modules);

  auto unreadable = survey.loader.damaged();
  append(unreadable, survey.installed.malformed);
  if (!unreadable.empty()) {
    findings.push_back({"cuda_compat.file_unreadable", Severity::note,
                        "skipped, as truncated or malformed: " + abbreviate(unreadable, 4),
                        "install that package again, if the job uses it"});
  }
}

}  // namespace

Reply audit_stack(const Request& request) {
  auto stack = stack_of(request.node);
  libraries::Loader loader;
  const auto installed = read_installed(request.inventory.python);
  Reply reply;
  check_packages({request, stack, installed, loader}, repaired_environment(request), stack, reply.findings);
  reply.facts = stack;
  return reply;
}

Reply inspect_stack(const Request& request) {
  const auto& python = request.inventory.python;
  auto stack = describe_driver(request);
  Reply reply;
  reply.findings = judge_driver(request.inventory, request.env, stack);
  if (!request.inventory.gpus.empty() && python.torch && stack.framework.empty()) {
    reply.findings.push_back(
        {"cuda_compat.torch_without_cuda", Severity::note,
         text("torch {} was built without CUDA, so it cannot use the GPUs", python.torch->version)});
  }
  if (!python.problem.empty()) {
    reply.findings.push_back({"cuda_compat.python_skipped", Severity::skipped,
                              text("the checks of {}: {}", python.executable, python.problem)});
  }
  auto env = request.env;
  if (stack.is_read) {
    libraries::Loader loader;
    const auto installed = read_installed(python);
    const Survey survey{request, stack, installed, loader};
    if (const auto* jax = installed.find("jax")) stack.jax = jax->version;
    auto runtime = check_runtime(survey);
    append(reply.findings, runtime.findings);
    env = std::move(runtime.env);
    stack.cudnn = runtime.cudnn;
    stack.repairs = std::move(runtime.repairs);
    reply.audit = request.job.command == Mode::run && request.job.check == CheckLevel::quick;
    if (request.job.check != CheckLevel::off && !reply.audit) check_packages(survey, env, stack, reply.findings);
  }
  describe_nccl(python, env, stack);
  reply.facts = stack;
  return reply;
}

}  // namespace gpulaunch::cuda_compat
