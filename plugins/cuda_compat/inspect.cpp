#include "plugins/cuda_compat/inspect.hpp"

#include "launcher/sdk/values.hpp"
#include "plugins/cuda_compat/driver.hpp"
#include "plugins/cuda_compat/extensions.hpp"
#include "plugins/cuda_compat/forward.hpp"
#include "plugins/cuda_compat/gpu_code.hpp"
#include "plugins/cuda_compat/repair.hpp"
#include "plugins/cuda_compat/rules.hpp"
#include "plugins/cuda_compat/runtime.hpp"
#include "plugins/libs/nccl.hpp"

namespace gpulaunch::cuda_compat {
namespace {

bool can_run(const Request& request, const Stack& stack) {
  const int served = request.inventory.driver.cuda_version;
  if (is_too_old(served, stack.cuda)) return false;
  const auto& torch = request.inventory.python.torch;
  return !torch || stack.module != "torch" ||
         !check_torch_code(*torch, narrowed_to_job(request, stack).inventory.gpus, served, Severity::note);
}

// A JAX job may load its data with torch, so of two frameworks, one that cannot run here is not taken for the job's.
std::vector<Stack> rank_frameworks(const Request& request) {
  auto frameworks = find_frameworks(request.inventory.python);
  if (frameworks.size() > 1 && !can_run(request, frameworks.front()) && can_run(request, frameworks.back()))
    std::swap(frameworks.front(), frameworks.back());
  return frameworks;
}

Stack describe_driver(const Request& request, Stack stack) {
  const auto& inventory = request.inventory;
  stack.libcuda = inventory.driver.library;
  stack.driver = inventory.nvidia.module_version;
  if (inventory.driver.cuda_version > 0) stack.driver_cuda = cuda_version_text(inventory.driver.cuda_version);
  stack.has_gpu = job_is_offered_gpus(request);
  stack.needs_cuda = request.job.asked_for_gpus || (request.job.python && !stack.framework.empty() && stack.has_gpu);
  if (inventory.script.asks_for_gloo && !inventory.script.names_gpus) stack.needs_cuda = false;
  stack.is_read = !inventory.python.search_path.empty();
  if (inventory.python.torch) stack.torch = inventory.python.torch->version;
  return stack;
}

// Such a repair has been tried in a probe, with and without.
bool driver_repair_is_withheld(const Request& request) {
  const auto withholds = [](const ChangesReply& reply) {
    return find_by(reply.findings, &Finding::id, "cuda_compat.not_repaired") != nullptr;
  };
  return !request.job.repair && request.job.sysroot.empty() &&
         (withholds(repair_driver_path(request)) || withholds(enable_forward_compatibility(request, request.env)));
}

Findings check_driver(const Request& request, const Stack& stack, const Stack& other) {
  auto findings = judge_driver(request, stack);
  if (auto* error = find_by(findings, &Finding::severity, Severity::error);
      error != nullptr && driver_repair_is_withheld(request))
    *error = proven(*error);
  if (!findings.empty() || other.module == stack.module || request.inventory.driver.state != DriverState::ready)
    return findings;
  findings = judge_versions(request.inventory, describe_driver(request, other), Severity::warning);
  for (auto& finding : findings)
    finding.message += text(". The job is taken to use {}, which can run", stack.framework);
  return findings;
}

// `visible` also has the GPUs that get no worker.
Findings check_torch_on_gpus(const Survey& survey, const std::vector<Gpu>& visible) {
  const auto& inventory = survey.request.inventory;
  const auto& torch = inventory.python.torch;
  const int served = inventory.driver.cuda_version;
  if (!torch || is_too_old(served, torch->cuda) || !check_torch_code(*torch, visible, served, Severity::note))
    return {};
  const auto severity = survey.stack.module == "torch" ? survey.severity() : Severity::warning;
  Findings findings;
  Strings usable;
  for (const auto& gpu : visible) {
    const bool in_use = find_by(inventory.gpus, &Gpu::ordinal, gpu.ordinal) != nullptr;
    if (auto finding = check_torch_code(*torch, {gpu}, served, in_use ? severity : Severity::note)) {
      if (!in_use) finding->message += ". That GPU gets no worker";
      findings.push_back(std::move(*finding));
    } else {
      usable.push_back(gpu.selector);
    }
  }
  for (auto& finding : findings) {
    if (!usable.empty())
      finding.fix = text("leave it out with CUDA_VISIBLE_DEVICES={}, or {}", join(usable, ","), finding.fix);
  }
  return findings;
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

void check_packages(const Survey& survey, const std::vector<Gpu>& visible, const Environment& env, Stack& stack,
                    Findings& findings) {
  const auto& inventory = survey.request.inventory;
  append(findings, check_torch_on_gpus(survey, visible));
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

FactsReply audit_stack(const AuditRequest& request) {
  auto stack = stack_of(request.node);
  libraries::Loader loader;
  auto saved = take_saved_installed(request.scratch);
  const auto installed = saved ? std::move(*saved) : read_installed(request.inventory.python);
  FactsReply reply;
  const auto job = narrowed_to_job(request, stack);
  check_packages({job, stack, installed, loader}, request.inventory.gpus, repaired_environment(request), stack,
                 reply.findings);
  reply.facts = stack;
  return reply;
}

FactsReply inspect_stack(const InspectRequest& request) {
  const auto frameworks = rank_frameworks(request);
  auto stack = describe_driver(request, frameworks.front());
  const auto job = narrowed_to_job(request, stack);
  const auto& python = job.inventory.python;
  FactsReply reply;
  reply.findings = check_driver(request, stack, frameworks.back());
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
    const Survey survey{job, stack, installed, loader};
    if (const auto* jax = installed.find("jax")) stack.jax = jax->version;
    auto runtime = check_runtime(survey);
    append(reply.findings, runtime.findings);
    env = std::move(runtime.env);
    stack.cudnn = runtime.cudnn;
    stack.repairs = std::move(runtime.repairs);
    reply.audit = request.job.command == Mode::run && request.job.check == CheckLevel::quick;
    if (reply.audit) save_installed(installed, request.scratch);
    if (request.job.check != CheckLevel::off && !reply.audit)
      check_packages(survey, request.inventory.gpus, env, stack, reply.findings);
  }
  describe_nccl(python, env, stack);
  reply.facts = stack;
  return reply;
}

}  // namespace gpulaunch::cuda_compat
