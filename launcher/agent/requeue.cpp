#include "launcher/agent/requeue.hpp"

#include "launcher/base/log.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/diagnosis/host_faults.hpp"

namespace gpulaunch {
namespace {

std::optional<Setback> setback_of(const message::End& ending, bool was_signalled, bool has_bad_hardware) {
  if (ending.status == exit_status::success || ending.left_out) return std::nullopt;
  const bool stopped_by_signal = !ending.failure && ending.status > exit_status::from_signal(0);
  if (!stopped_by_signal && !ending.stop && !has_bad_hardware) return std::nullopt;
  if (stopped_by_signal || was_signalled) return Setback::signal;
  return ending.stop ? Setback::planned_stop : Setback::hardware;
}

}  // namespace

Async<> requeue_if_due(SlurmController& slurm, Reporter& reporter, RequeueTerms terms) {
  const auto ending = reporter.state().ending.value_or(message::End());
  const auto faults = hardware_behind(ending.failure, reporter.state().latest_findings);
  const auto setback = setback_of(ending, terms.was_signalled, !faults.empty());
  if (!setback) co_return;
  const auto job = co_await slurm.read_job();
  if (!job) co_return log::warn("the job is not requeued: " + slurm.trouble());
  const auto ruling = rule_on_requeue(*setback, *job, slurm.restarts(), terms.most_requeues);
  if (!ruling.requeues && !ruling.words.empty()) log::error(ruling.words);
  if (!ruling.requeues) co_return;

  auto hosts = collect(faults, &HostFault::host);
  append(hosts, terms.bad_hosts);
  const auto exclusions = co_await slurm.find_exclusions(*job, hosts);
  // First, since the requeue ends this process and what carries its output.
  reporter.publish(event::Requeuing{
      ruling.words + (exclusions.empty() ? "" : ". It leaves out " + abbreviate(exclusions)), exclusions});
  co_await reporter.write_files();
  const bool has_worked = co_await slurm.requeue(*job, exclusions);
  if (!has_worked)
    log::warn(text("the requeue{} failed: {}", exclusions.empty() ? "" : ", or leaving those out,", slurm.trouble()));
}

}  // namespace gpulaunch
