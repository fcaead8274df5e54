#include <climits>
#include <csignal>

#include "launcher/cli/readers.hpp"

namespace gpulaunch {
namespace {

// A configuration file may also be used outside Slurm.
void do_without_slurm(const Given& given, const std::string& problem, Strings& warnings) {
  if (given.source == Source::flag) reject(given, problem);
  warnings.push_back(text("{} has no effect: {}", given.place, problem));
}

}  // namespace

void read_time_limit(const Lookup& given, const Environment& env, Settings& settings) {
  // Slurm's variables do not travel over ssh.
  const bool under_slurm = env.contains("SLURM_JOB_ID") && !settings.hosts && !settings.host_file;
  const auto* limit = given("time-limit");
  const auto* before = given("stop-before");
  const auto* signal = given("stop-signal");
  auto& plan = settings.stop;
  if (limit != nullptr) plan.limit_seconds = to_duration(*limit);
  if (before != nullptr) plan.before_seconds = to_duration(*before);
  if (limit != nullptr && before != nullptr && plan.before_seconds >= plan.limit_seconds)
    reject(*before, text("'{}' leaves no time to run within {} '{}'", before->value, limit->place, limit->value));
  const int number = signal != nullptr ? to_catchable_signal(*signal) : SIGTERM;
  if (const auto* requeues = given("requeue")) settings.most_requeues = to_integer(*requeues, 0, INT_MAX);
  if (settings.most_requeues > 0 && !under_slurm) {
    settings.most_requeues = 0;
    settings.warnings.push_back(text("{} has no effect: this is no Slurm job", given("requeue")->place));
  }
  const auto* other = before != nullptr ? before : signal;
  if (limit != nullptr || (other != nullptr && under_slurm)) {
    plan.signal = number;
  } else if (other != nullptr) {
    do_without_slurm(*other, "outside Slurm, this needs --time-limit", settings.warnings);
  }
}

}  // namespace gpulaunch
