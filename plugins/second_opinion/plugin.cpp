#include "plugins/second_opinion/plugin.hpp"

#include "launcher/sdk/probe.hpp"
#include "launcher/sdk/values.hpp"
#include "plugins/libs/local_ranks.hpp"
#include "plugins/libs/stack.hpp"
#include "scripts/all_reduce_py.hpp"

namespace gpulaunch::second_opinion {
namespace {

using kernels::RankResult;
using kernels::RankStatus;

constexpr std::size_t all_reduce_bytes = 16U << 20U;

// What all_reduce.py is told.
struct FrameworkTask {
  std::string framework;
  std::string first_on_path;
  int rank = 0;
  int ranks = 1;
  std::vector<int> gpus;  // none: the processor
  bool collective = true;
  bool over_gpus = true;
  std::string address;
  std::size_t bytes = all_reduce_bytes;
  double meeting_seconds = 0;
};
GPULAUNCH_JSON(FrameworkTask, framework, first_on_path, rank, ranks, gpus, collective, over_gpus, address, bytes,
               meeting_seconds)

// Where discovery found no GPU it may be wrong, so the framework is asked for them all the same.
std::vector<int> gpus_of(int local_rank, const Request& request, const Stack& stack) {
  const auto& gpus = request.inventory.gpus;
  if (!stack.needs_cuda && request.inventory.amd_gpus == 0) return {};
  if (gpus.empty()) return {local_rank};
  if (request.node.workers == 1) return collect(narrowed_to_job(request, stack).inventory.gpus, &Gpu::ordinal);
  return {gpus.at(local_rank).ordinal};
}

void become_python(const FrameworkTask& task, const Request& request, const RankLink& link) {
  auto env = request.env;
  for (const auto& [name, value] : link.nccl_variables) env[name] = value;
  env.emplace("OMP_NUM_THREADS", "1");
  ::dup2(link.parent.descriptor(), STDIN_FILENO);
  link.output.take_over_streams();
  exec({{request.inventory.python.executable, "-c", std::string(embedded::all_reduce_py()), dump_json(task)}, env});
}

CollectiveResult ask_framework(const OpinionTask& task, const Request& request, const Exchange& exchange) {
  const auto& stack = stack_of(request.node);
  LocalRanks ranks(task.timeouts);
  for (int local_rank = 0; local_rank < task.local_ranks; ++local_rank) {
    const FrameworkTask own{.framework = stack.module,
                            .first_on_path = request.inventory.python.search_path.front(),
                            .rank = task.first_rank + local_rank,
                            .ranks = task.ranks,
                            .gpus = gpus_of(local_rank, request, stack),
                            .collective = task.collective,
                            .over_gpus = task.over_gpus,
                            .address = task.address,
                            .meeting_seconds = task.timeouts.running};
    ranks.add(own.rank, [&](const RankLink& link) { become_python(own, request, link); });
  }
  return ranks.run(exchange);
}

CollectiveResult repeat_probe(const OpinionTask& task, const Request& request, const Exchange& exchange) {
  const auto& stack = stack_of(request.node);
  if (request.inventory.gpus.empty() || (task.collective && (stack.nccl.empty() || !task.over_gpus)))
    return {.ranks = {{.status = RankStatus::unavailable, .problem = "there is no PyTorch, JAX or NCCL to ask"}}};
  const auto job = narrowed_to_job(request, stack);
  const kernels::RankTask first{.nccl = task.collective ? stack.nccl : "",
                                .rank = task.first_rank,
                                .ranks = task.ranks,
                                .bytes = all_reduce_bytes,
                                .passes = 5};
  return run_collective({task.local_ranks, first, task.timeouts}, job, exchange).result.get<CollectiveResult>();
}

OpinionResult result_of(const RankResult& rank) {
  switch (rank.status) {
    case RankStatus::ok:
      return OpinionResult::passed;
    case RankStatus::wrong_values:
      return OpinionResult::wrong_values;
    case RankStatus::timed_out:
      return OpinionResult::hung;
    case RankStatus::unavailable:
      return OpinionResult::unavailable;
    case RankStatus::abandoned:
      return OpinionResult::abandoned;
    default:
      return OpinionResult::failed;
  }
}

Opinion summarise(const CollectiveResult& all, int ranks) {
  const auto& worst = *std::ranges::min_element(all.ranks, {}, result_of);
  Opinion opinion{.result = result_of(worst), .gpus_work = all.were_ready, .problem = worst.problem};
  if (opinion.result == OpinionResult::hung)
    opinion.problem = text("rank {} made no progress for {:.0f} s {}", worst.rank, worst.idle_seconds, worst.problem);
  if (!worst.nccl_warnings.empty()) opinion.problem += ". NCCL says: " + worst.nccl_warnings.back();
  opinion.transport = join(all.choices.transports, " and ");
  const double seconds = std::ranges::min(collect(all.ranks, &RankResult::seconds));
  if (seconds > 0)
    opinion.bus_gigabytes_per_second = kernels::bus_bandwidth({"all_reduce", all_reduce_bytes, seconds}, ranks);
  return opinion;
}

MeasureReply measure(const MeasureRequest& request, const Exchange& exchange) {
  const auto task = request.task.get<OpinionTask>();
  const auto& stack = stack_of(request.node);
  const bool has_framework = request.job.python && stack.is_read && !stack.module.empty();
  auto opinion = summarise((has_framework ? ask_framework : repeat_probe)(task, request, exchange), task.ranks);
  opinion.stack = stack.module == "jax" ? "the job's own JAX" : "the job's own torch";
  if (!has_framework) opinion.stack = "NCCL, tried again,";
  return {.result = opinion, .halt = !opinion.passed()};
}

}  // namespace

BuiltinPlugin plugin() { return {.name = second_opinion_plugin, .measure = measure}; }

}  // namespace gpulaunch::second_opinion
