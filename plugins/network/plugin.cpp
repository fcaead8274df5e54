#include "plugins/network/plugin.hpp"

#include "plugins/libs/nccl_symptoms.hpp"
#include "plugins/libs/tcp_ring.hpp"
#include "plugins/network/hooks.hpp"
#include "plugins/network/isolated.hpp"
#include "plugins/network/platform.hpp"
#include "plugins/network/profile.hpp"
#include "plugins/network/ucx.hpp"

namespace gpulaunch::network {
namespace {

MeasureReply measure(const MeasureRequest& request, const Exchange& exchange) {
  const auto& task = request.task;
  MeasureReply reply;
  if (task.contains("verbs")) {
    const auto verbs = task.at("verbs").get<VerbsTask>();
    reply.result = run_isolated([&](const Exchange& own) { return Json(transfer_over_verbs(verbs, own)); }, exchange,
                                request.timeout / 2);
  } else if (task.contains("ucx")) {
    const double seconds = std::min(request.settings.at("ucx_timeout").get<double>(), request.timeout / 2);
    reply.result = run_isolated([](const Exchange& own) { return Json(transfer_over_ucx(own)); }, exchange, seconds);
  } else {
    reply.result =
        tcp_ring::run(task.get<tcp_ring::RingTask>(), exchange, Clock::now() + from_seconds(request.timeout));
  }
  return reply;
}

std::optional<Finding> explain_failure(const DiagnoseRequest& request) {
  return explain_nccl_symptom(request.failure->output);
}

void check_site(const JobInfo& job) {
  if (!job.platform.empty() || path_exists(job.site_dir)) load_profiles(job);
}

void record(const Tree& tree, const Request& request) {
  Reservations unused;
  resolve_platform(tree, request, unused);
}

}  // namespace

BuiltinPlugin plugin() {
  return {.name = "network",
          .inspect = inspect,
          .measure = measure,
          .monitor = monitor,
          .decide = decide,
          .configure = configure,
          .explain_failure = explain_failure,
          .needs_monitor = needs_monitor,
          .check_site = check_site,
          .record = record};
}

}  // namespace gpulaunch::network
