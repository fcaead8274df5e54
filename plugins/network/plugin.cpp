#include "plugins/network/plugin.hpp"

#include "plugins/network/hooks.hpp"
#include "plugins/network/isolated.hpp"
#include "plugins/network/platform.hpp"
#include "plugins/network/profile.hpp"
#include "plugins/network/symptoms.hpp"
#include "plugins/network/ucx.hpp"
#include "plugins/tcp_ring/tcp_ring.hpp"

namespace gpulaunch::network {
namespace {

Reply measure(const Request& request, const Exchange& exchange) {
  const auto& task = request.task;
  Reply reply;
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

Reply diagnose(const Request& request) {
  return about_the_failure(request, explain_symptom(request.failure.value("output", "")));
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
  return {"network",
          {{.hook = Hook::inspect, .in_probe = inspect},
           {.hook = Hook::decide, .pure = decide},
           {.hook = Hook::measure, .in_probe = measure},
           {.hook = Hook::configure, .pure = configure},
           {.hook = Hook::diagnose, .pure = diagnose}},
          check_site,
          record};
}

}  // namespace gpulaunch::network
