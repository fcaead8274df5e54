#include "launcher/slurm/controller.hpp"

#include "launcher/base/files.hpp"
#include "launcher/base/log.hpp"
#include "launcher/process/probe.hpp"

namespace gpulaunch {
namespace {

constexpr auto controller_time = 20s;
constexpr std::size_t max_answer = 16U << 20U;

// A job's exclusions can change only once it is pending, and by then all its processes have had SIGTERM.
constexpr const char* requeue_script =
    R"sh(trap "" TERM; scontrol requeue "$1" && { [ -z "$2" ] || scontrol update "JobId=$1" "ExcNodeList=$2"; })sh";

}  // namespace

Strings output_of_slurm(const Strings& argv, const Environment& env) {
  if (!find_on_path(argv.front(), env)) return {};
  Helper program(argv, env);
  Strings lines;
  for (const auto deadline = Clock::now() + controller_time; auto line = program.next_line(deadline);)
    lines.push_back(*line);
  if (const auto complaint = program.last_output(); !complaint.empty()) log::warn(complaint);
  return lines;
}

SlurmController::SlurmController(Loop& loop, Reaper& reaper, Environment env)
    : loop_(loop), reaper_(reaper), env_(std::move(env)) {
  env_["SLURM_TIME_FORMAT"] = "%s";
}

Async<std::optional<Strings>> SlurmController::run(Strings argv) {
  const auto name = argv.front();
  Call call(loop_, reaper_, Command{std::move(argv), env_}, max_answer);
  call.send("", true);
  const auto outcome = co_await call.wait(Clock::now() + controller_time);
  const auto trouble = describe_trouble(outcome, to_seconds(controller_time));
  if (!trouble) co_return split_list(outcome.output, '\n');
  trouble_ = text("{} {}", name, *trouble);
  co_return std::nullopt;
}

Async<std::optional<SlurmJob>> SlurmController::read_job() {
  trouble_ = "scontrol does not show the job";
  const Strings command{"scontrol", "--oneliner", "show", "job", job_id()};
  const auto lines = co_await run(command);
  co_return read_slurm_job(lines.value_or(Strings()), job_id());
}

Async<Strings> SlurmController::find_exclusions(SlurmJob job, Strings hosts) {
  if (hosts.empty()) co_return Strings();
  const Strings list_nodes{"sinfo", "--noheader", "--Node", "--partition=" + job.partition, node_names_format};
  const auto nodes = co_await run(list_nodes);
  const Strings expand{"scontrol", "show", "hostnames", job.excluded};
  std::optional<Strings> excluded = Strings();
  if (!job.excluded.empty()) excluded = co_await run(expand);
  co_return nodes&& excluded ? choose_exclusions(job, hosts, *excluded, *nodes) : Strings();
}

Async<bool> SlurmController::requeue(SlurmJob job, Strings exclusions) {
  if (!exclusions.empty() && !job.excluded.empty()) exclusions.push_back(job.excluded);
  const Strings command{"/bin/sh", "-c", requeue_script, "sh", job.id, join(exclusions, ",")};
  const auto answer = co_await run(command);
  co_return answer.has_value();
}

}  // namespace gpulaunch
