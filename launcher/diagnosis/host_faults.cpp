#include "launcher/diagnosis/host_faults.hpp"

#include <array>

#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

// The driver's own verdicts, which need no test.
constexpr auto driver_verdicts =
    std::to_array<std::string_view>({"health.gpu_needs_recovery", "health.memory_failing"});
constexpr auto breakdowns = std::to_array<std::string_view>(
    {"health.gpu_lost", "health.bad_memory", "health.bad_arithmetic", "health.wrong_values", "health.link_dead",
     "health.xid", "health.ecc_errors", "health.nvlink_down", "health.nvlink_errors", "health.nvlink_fabric"});
constexpr auto slowdowns = std::to_array<std::string_view>(
    {"health.gpu_slow", "health.node_slow", "health.gpu_throttled", "health.pcie_narrow"});
// What a broken GPU looks like to a script. A bug can look the same, so these need a finding beside them.
constexpr auto doubtful_errors = std::to_array<std::string_view>({"cuda.launch_failure", "cuda.busy"});

}  // namespace

HostFaults host_faults_in(const Findings& findings) {
  HostFaults faults;
  for (const auto& finding : findings) {
    const auto& id = finding.id;
    const bool is_verdict = has(driver_verdicts, id) || id.ends_with(".host_excluded");
    if (finding.node.empty() || finding.ignored || finding.severity > Severity::warning ||
        !(is_verdict || has(breakdowns, id) || has(slowdowns, id)))
      continue;
    faults.push_back({finding.node, id, finding.message,
                      is_verdict || (finding.severity == Severity::error && !finding.is_suspicion())});
  }
  return faults;
}

HostFaults host_faults_in(const Failure& failure) {
  // A restarted server may know a lost node only as "of rank 2".
  if (failure.kind == FailureKind::lost_node && !contains(failure.host, " ") &&
      !failure.detail.starts_with(signalled_node_detail))
    return {{failure.host, "launcher.node_lost", failure.detail}};
  if (failure.diagnosis && failure.diagnosis->id == "cuda.hardware")
    return {{failure.host, failure.diagnosis->id, failure.diagnosis->cause, true}};
  return {};
}

HostFaults hardware_behind(const std::optional<Failure>& failure, const Findings& findings) {
  if (auto own = failure ? host_faults_in(*failure) : HostFaults(); !own.empty()) return own;
  const bool gpu_may_be_behind_it =
      failure && (failure->kind == FailureKind::hang || failure->kind == FailureKind::communication ||
                  has(doubtful_errors, failure->diagnosis.value_or(Diagnosis()).id));
  auto telling = findings;
  std::erase_if(telling, [&](const Finding& finding) {
    return failure ? !gpu_may_be_behind_it || has(slowdowns, finding.id) : finding.severity != Severity::error;
  });
  return host_faults_in(telling);
}

}  // namespace gpulaunch
