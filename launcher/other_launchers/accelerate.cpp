#include "launcher/other_launchers/accelerate.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/inventory/python.hpp"
#include "launcher/process/probe.hpp"
#include "scripts/ask_accelerate_py.hpp"

namespace gpulaunch {
namespace {

// It imports torch, perhaps from a cold file system.
constexpr auto accelerate_time = 10min;

// As ask_accelerate.py prints it.
struct AccelerateAnswer {
  std::string python;
  std::string kind;  // simple, multi_gpu or deepspeed
  bool has_file = false;
  int machines = 1;
  int processes = 1;
  int machine_rank = 0;
  std::string address = "HOST";
  int port = default_master_port;
  bool uses_cpu = false;
  int script_words = 1;
  bool is_module = false;
  bool is_program = false;
  Environment variables;
};
GPULAUNCH_JSON(AccelerateAnswer, kind, has_file, machines, processes, machine_rank, address, port, uses_cpu,
               script_words, is_module, is_program, variables)

std::string python_of(const LauncherCommand& command, const WorkerSettings& workers, const Environment& env) {
  if (!workers.python.empty()) return workers.python;
  const auto& name = command.head.front();
  const auto program = contains(name, "/") ? fs::path(name) : find_on_path(name, env).value_or("/proc/self/exe");
  return choose_python(env, real_path(program).parent_path()).executable;
}

AccelerateAnswer ask_accelerate(const LauncherCommand& command, const std::string& python, const Environment& env) {
  constexpr std::string_view label = "gpulaunch ";
  if (python.empty())
    throw UsageError("no Python was found for accelerate. Activate an environment, or set PYTHON_EXEC");
  Strings argv{python, "-c", std::string(embedded::ask_accelerate_py())};
  append(argv, command.flag_words());
  append(argv, command.script);
  Helper accelerate(argv, env);
  const auto deadline = Clock::now() + accelerate_time;
  while (const auto line = accelerate.next_line(deadline)) {
    if (!line->starts_with(label)) continue;
    auto answer = parse_json(line->substr(label.size())).get<AccelerateAnswer>();
    answer.python = python;
    return answer;
  }
  throw UsageError(text("accelerate launch, under {}, failed: {}", python,
                        Clock::now() >= deadline ? "it gave no answer in time" : accelerate.last_output()));
}

// A file's count is for its own machines, and a flag's is for the job.
void take_worker_count(const LauncherCommand& command, const AccelerateAnswer& answer, const OuterJob& job,
                       WorkerSettings& workers) {
  const bool has_flag = command.value("num_processes").has_value();
  if (workers.count_is_given) return;
  workers.per = has_flag || answer.has_file ? WorkersPer::number : WorkersPer::gpu_if_any;
  const int machines = has_flag && !command.node_count() ? job.nodes : std::max(answer.machines, 1);
  workers.count = answer.processes / machines;
  if (workers.per == WorkersPer::number &&
      (answer.processes % machines != 0 || workers.count < 1 || workers.count > max_workers_on_node)) {
    auto own_words = job.own_words;
    append(own_words, {"--nproc-per-node", std::to_string(std::clamp(answer.processes, 1, max_workers_on_node))});
    refuse_with_line(
        text("accelerate's {} do not go evenly on {}",
             answer.processes == 1 ? "1 process" : text("{} processes", answer.processes), counted(machines, "node")),
        own_words, command.words());
  }
}

Strings complete_flags(const LauncherCommand& command, const AccelerateAnswer& answer) {
  Strings flags;
  // The simple launcher starts one process, whatever the counts. DeepSpeed's others would log in to every node.
  if (answer.kind == "simple") flags = {"--multi_gpu"};
  if (answer.kind == "deepspeed") flags = {"--deepspeed_multinode_launcher=standard"};
  return command.without(command.meeting_flags()).without({"cpu"}).words(flags);
}

Strings take_its_place(const LauncherCommand& command, const AccelerateAnswer& answer, WorkerSettings& workers) {
  const auto words = command.words();
  workers.entrypoint.assign(words.end() - std::clamp<std::ptrdiff_t>(answer.script_words, 1, std::ssize(words)),
                            words.end());
  workers.launch = answer.is_module ? Launch::module : Launch::script;
  workers.python = answer.python;
  if (answer.is_program) {
    workers.launch = Launch::program;
    workers.preload.reset();
  }
  Strings warnings;
  for (const auto* name : {"max_restarts", "tee", "redirects", "log_dir", "role", "rdzv_conf"}) {
    if (command.value(name))
      warnings.push_back(text("--{} has no effect after accelerate launch. Give it to gpulaunch, before that", name));
  }
  return warnings;
}

}  // namespace

Strings adopt_accelerate(const LauncherCommand& command, const OuterJob& job, WorkerSettings& workers,
                         Environment& env) {
  const auto answer = ask_accelerate(command, python_of(command, workers, env), env);
  if (answer.machines > 1 && !job.has_size) {
    auto own_words = job.own_words;
    append(own_words, {"--nnodes", std::to_string(answer.machines), "--node-rank", std::to_string(answer.machine_rank),
                       "--master-addr", answer.address, "--master-port", std::to_string(answer.port)});
    refuse_with_line(text("accelerate is set for {} machines, and gpulaunch was told of none", answer.machines),
                     own_words, command.words());
  }
  take_worker_count(command, answer, job, workers);
  if (answer.uses_cpu) env.emplace("ACCELERATE_USE_CPU", "true");
  if (workers.exec) {
    workers.entrypoint = complete_flags(command, answer);
    return {};
  }
  for (const auto& [name, value] : answer.variables) env[name] = value;
  return take_its_place(command, answer, workers);
}

}  // namespace gpulaunch
