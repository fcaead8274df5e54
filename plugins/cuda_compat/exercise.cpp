#include "plugins/cuda_compat/exercise.hpp"

#include "launcher/sdk/probe.hpp"
#include "launcher/sdk/values.hpp"
#include "plugins/cuda_compat/symptoms.hpp"
#include "plugins/libs/stack.hpp"
#include "scripts/exercise_py.hpp"

namespace gpulaunch::cuda_compat {
namespace {

struct ExerciseStep {
  std::string step;  // empty after the last
  bool done = false;
  std::string problem;
};
GPULAUNCH_JSON(ExerciseStep, step, done, problem)

Finding judge_step(const ExerciseStep& step, const Stack& stack) {
  if (contains(lower(step.problem), "out of memory") || contains(step.problem, "busy or unavailable"))
    return {"cuda_compat.exercise_skipped", Severity::skipped, text("the {} check: the GPU is in use", step.step)};
  // A job need not use any one extension, nor cuDNN's attention.
  const bool is_essential = has(Strings{"import " + stack.module, "cuDNN", "convolution", "attention"}, step.step);
  const auto cause = explain_symptom(step.problem, stack);
  return proven({step.step.starts_with("import ") ? "cuda_compat.import_failed" : "cuda_compat.operation_failed",
                 is_essential && stack.needs_cuda ? Severity::error : Severity::warning,
                 text("{} failed: {}", step.step, step.problem),
                 cause ? text("most likely, {}: {}", cause->message, cause->fix)
                       : "training would fail in the same way if it does this"});
}

}  // namespace

MeasureReply exercise_stack(const Request& request) {
  const auto& stack = stack_of(request.node);
  const auto gpus = narrowed_to_job(request, stack).inventory.gpus;
  const bool on_gpu = !stack.framework.empty() && request.inventory.driver.state == DriverState::ready && !gpus.empty();
  Strings argv{request.inventory.python.executable, "-c", std::string(embedded::exercise_py()), stack.module,
               on_gpu ? std::to_string(gpus.front().ordinal) : "cpu"};
  append(argv, stack.modules);
  Helper python(argv, request.env);
  const auto deadline = Clock::now() + from_seconds(request.timeout);
  constexpr std::string_view mark = "gpulaunch ";
  MeasureReply reply;
  Strings passed;
  ExerciseStep current{"starting Python"};
  while (const auto line = current.step.empty() ? std::nullopt : python.next_line(deadline)) {
    if (!line->starts_with(mark)) continue;
    current = parse_json(line->substr(mark.size())).get<ExerciseStep>();
    if (!current.problem.empty()) reply.findings.push_back(judge_step(current, stack));
    if (current.done && current.problem.empty()) passed.push_back(current.step);
  }
  if (!current.step.empty() && Clock::now() >= deadline) {
    reply.findings.push_back(
        {"cuda_compat.exercise_skipped", Severity::skipped,
         text("the rest of the full check: {} did not finish within {:g} s", current.step, request.timeout),
         "raise --check-timeout"});
  } else if (!current.step.empty()) {
    current.problem = "Python " + python.end();
    reply.findings.push_back(judge_step(current, stack));
  }
  reply.result = passed;
  return reply;
}

DecideReply decide_exercise(const DecideRequest& request) {
  if (request.job.check != CheckLevel::full) return {};
  DecideReply reply;
  if (request.rounds.empty()) {
    TaskGroup group;
    for (int node = 0; node < std::ssize(request.nodes); ++node) {
      if (!stack_of(request.nodes[node]).module.empty()) group.nodes.push_back(node);
    }
    if (!group.nodes.empty()) reply.round = PluginRound{{group}, false, std::nullopt, "importing the stack"};
    return reply;
  }
  const auto passed = collect(request.rounds.front().groups.front().results, [](const NodeResult& node) {
    return node.result.is_array() ? node.result.get<Strings>() : Strings();
  });
  auto everywhere = passed.front();
  std::erase_if(everywhere, [&](const std::string& step) {
    return !std::ranges::all_of(passed, [&](const Strings& own) { return has(own, step); });
  });
  if (!everywhere.empty()) reply.summary = "ran for real: " + abbreviate(everywhere, 12);
  reply.details = {{"test", "exercise"}, {"passed", everywhere}};
  return reply;
}

}  // namespace gpulaunch::cuda_compat
