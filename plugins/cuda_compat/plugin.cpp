#include "plugins/cuda_compat/plugin.hpp"

#include "launcher/sdk/values.hpp"
#include "plugins/cuda_compat/compare.hpp"
#include "plugins/cuda_compat/exercise.hpp"
#include "plugins/cuda_compat/forward.hpp"
#include "plugins/cuda_compat/inspect.hpp"
#include "plugins/cuda_compat/repair.hpp"
#include "plugins/cuda_compat/rules.hpp"
#include "plugins/cuda_compat/symptoms.hpp"

namespace gpulaunch::cuda_compat {
namespace {

ChangesReply prepare(const PrepareRequest& request) {
  if (!request.job.sysroot.empty()) return {};
  auto reply = repair_driver_path(request);
  Variables repaired(request.env);
  for (const auto& change : reply.changes) repaired.apply("cuda_compat", change, request.inventory);
  const auto forward = enable_forward_compatibility(request, repaired.env());
  append(reply.changes, forward.changes);
  append(reply.findings, forward.findings);
  return reply;
}

MeasureReply measure(const MeasureRequest& request, const Exchange& /*exchange*/) { return exercise_stack(request); }

std::string summarise_packages(const Stack& stack) {
  const auto packages = collect(stack.extensions, [](const auto& entry) { return entry.first; });
  return packages.empty() ? "" : "checked " + abbreviate(packages, 6);
}

std::string summarise(const Stack& stack, const Request& request) {
  Strings parts;
  if (!request.inventory.gpus.empty() && !stack.driver_cuda.empty()) {
    parts.push_back(text("driver {}for CUDA {}", stack.driver.empty() ? "" : stack.driver + " ", stack.driver_cuda));
    if (!stack.framework.empty())
      parts.push_back(text("{} needs CUDA {}", stack.framework, stack.cuda.substr(0, stack.cuda.find('.'))));
  }
  if (parts.empty() && request.job.command != Mode::doctor) return "";
  if (!stack.cudnn.empty()) parts.push_back("cuDNN " + stack.cudnn);
  if (!stack.extensions.empty()) parts.push_back(summarise_packages(stack));
  return join(parts, "; ");
}

DecideReply decide(const DecideRequest& request) {
  if (request.phase == Phase::verify) return decide_exercise(request);
  DecideReply reply;
  if (request.phase == Phase::choose && request.job.check != CheckLevel::off)
    reply.findings = compare_stacks(request.nodes);
  append(reply.findings, compare_extensions(request.nodes));
  const auto* stack = find_stack(request.nodes.front());
  if (stack == nullptr) return reply;
  reply.details = *stack;
  reply.summary = request.phase == Phase::choose ? summarise(*stack, request) : summarise_packages(*stack);
  return reply;
}

// Without it, an NCCL error leaves the job hanging.
void handle_async_errors(const Request& request, ChangesReply& reply) {
  const auto& python = request.inventory.python;
  if (!python.torch) return;
  const auto [read, ignored] = async_error_variables(python);
  reply.changes.push_back(
      {ChangeAction::by_default, read, "1", "so that an NCCL error ends the worker, and does not hang the job"});
  const auto in_force = lookup(request.env, read).value_or("1");
  const auto other = lookup(request.env, ignored);
  if (!other || *other == in_force) return;
  reply.findings.push_back(
      {"cuda_compat.async_error_conflict", Severity::warning,
       text("{}={} has no effect: torch {} goes by {}={}", ignored, *other, python.torch->version, read, in_force),
       text("unset {}, and set {} if you want another value", ignored, read)});
}

ChangesReply configure(const ConfigureRequest& request) {
  ChangesReply reply;
  reply.changes = stack_of(request.node).repairs;
  handle_async_errors(request, reply);
  return reply;
}

std::optional<Finding> explain_failure(const DiagnoseRequest& request) {
  return explain_symptom(request.failure->output, stack_of(request.node));
}

void check_site(const JobInfo& job) {
  if (path_exists(job.site_dir)) load_rules(job);
}

}  // namespace

BuiltinPlugin plugin() {
  return {.name = "cuda_compat",
          .prepare = prepare,
          .inspect = inspect_stack,
          .audit = audit_stack,
          .measure = measure,
          .decide = decide,
          .configure = configure,
          .explain_failure = explain_failure,
          .check_site = check_site};
}

}  // namespace gpulaunch::cuda_compat
