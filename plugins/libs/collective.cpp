#include "plugins/libs/collective.hpp"

#include <cstdlib>

#include "launcher/sdk/machine.hpp"
#include "plugins/libs/frameworks.hpp"
#include "plugins/libs/local_ranks.hpp"
#include "plugins/libs/nccl.hpp"
#include "plugins/libs/profiler_trial.hpp"

namespace gpulaunch {
namespace {

// The one that the framework would load, or else any. Its companion comes first, or another copy of that might.
Strings find_cublas(const Request& request) {
  libraries::Loader loader;
  auto map = libraries::load_framework(loader, request.inventory.python, request.env);
  const auto* cublas = map.find_stem("libcublas.so.");
  for (int major = request.inventory.driver.cuda_version / 1000; cublas == nullptr && major >= 11; --major)
    cublas = map.open(text("libcublas.so.{}", major));
  const auto* companion = map.find_stem("libcublasLt.so.");
  return cublas != nullptr && companion != nullptr ? Strings{companion->path, cublas->path} : Strings();
}

// A network plugin may link a CUDA runtime that is on no path, and that the job has loaded by then.
std::string runtime_for_plugins(const Request& request) {
  if (!user_setting("NCCL_NET_PLUGIN", request.env, request.inventory) &&
      libraries::find_library("libnccl-net.so", request.env).empty())
    return "";
  libraries::Loader loader;
  const auto map = libraries::load_framework(loader, request.inventory.python, request.env);
  const auto* runtime = map.find_stem("libcudart.so");
  return runtime != nullptr ? runtime->path : "";
}

void be_rank(const kernels::RankTask& task, const RankLink& link, const Environment& profiler_variables) {
  link.output.take_over_streams();
  for (const auto& [name, value] : profiler_variables) ::setenv(name.c_str(), value.c_str(), 1);
  for (const auto& [name, value] : link.nccl_variables) ::setenv(name.c_str(), value.c_str(), 1);
  ::setenv("NCCL_COMM_BLOCKING", "1", 1);
  // With one hardware queue and not eight, a context is made and destroyed in half the time.
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 0);
  // Loading NCCL's kernels is most of the check.
  ::setenv("CUDA_BINARY_LOADER_THREAD_COUNT", "4", 0);
  // Groups that are tested at once would all meet at that address.
  ::unsetenv("NCCL_COMM_ID");
  if (const auto parts = split(task.setting, '='); !parts.empty())
    ::setenv(parts.front().c_str(), parts.back().c_str(), 1);
  const auto result = kernels::run_rank(
      task,
      [&](const std::string& own_id) {
        link.parent.send({{"ready", own_id}});
        const auto id = link.parent.receive().value_or(Json());
        return id.is_string() ? std::optional(id.get<std::string>()) : std::nullopt;
      },
      link.progress);
  link.parent.send(result);
  // Leaving now could cut a connection that a slower rank is still reading. The parent ends us.
  link.parent.receive();
}

}  // namespace

MeasureReply run_collective(CollectiveTask task, const Request& request, const Exchange& exchange) {
  auto& own = task.first;
  if (!own.nccl.empty()) {
    // A repair or a platform may have put another NCCL first since the node was inspected.
    const auto nccl = libraries::find_nccl(request.inventory.python, request.env);
    if (!nccl.built_in && !nccl.path.empty()) own.nccl = nccl.path;
    own.cuda_runtime = runtime_for_plugins(request);
  }
  if (own.local.burn_seconds > 0) own.local.cublas = find_cublas(request);
  // Only the whole job's collective tests each GPU too. One rank alone gives a profiler nothing.
  std::optional<ProfiledCollective> profiled;
  if (request.job.watch != WatchLevel::off && !own.nccl.empty() && own.local.memory_bytes > 0 && own.ranks > 1)
    profiled.emplace(request, own.nccl);
  const auto profiler_variables = profiled ? profiled->variables() : Environment();
  LocalRanks ranks(task.timeouts);
  for (int gpu = 0; gpu < task.gpus; ++gpu, ++own.rank) {
    own.device = request.inventory.gpus.at(gpu).ordinal;
    ranks.add(own.rank, [&](const RankLink& link) { be_rank(own, link, profiler_variables); });
  }
  auto result = ranks.run(exchange);
  MeasureReply reply{.halt = ranks.are_lost() && !own.nccl.empty()};
  const auto has_passed = [](const kernels::RankResult& rank) { return rank.status == kernels::RankStatus::ok; };
  if (profiled) reply.profiler = profiled->conclude(std::ranges::all_of(result.ranks, has_passed));
  result.failed_with_profiler = reply.profiler && reply.profiler->has_failed;
  reply.result = result;
  return reply;
}

}  // namespace gpulaunch
