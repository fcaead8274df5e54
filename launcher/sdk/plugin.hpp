// A built-in plugin.
#pragma once

#include <functional>
#include "launcher/inventory/tree.hpp"
#include "launcher/sdk/hooks.hpp"

namespace gpulaunch {

// Offers a value to the group and waits for theirs. Once in a measurement, in a round that has `exchange`.
using Exchange = std::function<Exchanged(const Json&)>;

using Publish = std::function<void(const MonitorReply&)>;

inline Duration monitor_pause(const Json& settings) {
  return std::max<Duration>(from_seconds(settings.at("monitor_seconds").get<double>()), 100ms);
}

// Null for a hook that it does not have.
struct BuiltinPlugin {
  std::string name;

  // Each call of these gets a probe.
  ChangesReply (*prepare)(const PrepareRequest&) = nullptr;
  FactsReply (*inspect)(const InspectRequest&) = nullptr;
  FactsReply (*audit)(const AuditRequest&) = nullptr;
  MeasureReply (*measure)(const MeasureRequest&, const Exchange&) = nullptr;
  FindingsReply (*diagnose)(const DiagnoseRequest&) = nullptr;
  // Runs until it is ended.
  void (*monitor)(const MonitorRequest&, const Publish&) = nullptr;

  // These run in the agent, and must do no I/O.
  DecideReply (*decide)(const DecideRequest&) = nullptr;
  ChangesReply (*configure)(const ConfigureRequest&) = nullptr;
  // In place of `diagnose`: what the failed worker's output points to.
  std::optional<Finding> (*explain_failure)(const DiagnoseRequest&) = nullptr;
  // True where `inspect` would do no I/O either. It then gets no probe.
  bool (*inspect_is_pure)(const InspectRequest&) = nullptr;
  // False where `monitor` would have nothing to look at. It then gets no probe.
  bool (*needs_monitor)(const MonitorRequest&) = nullptr;

  // Throws UsageError for a fault in the plugin's files in the site's directory.
  void (*check_site)(const JobInfo&) = nullptr;
  // Reads through the tree all that the plugin would, so that a snapshot holds it.
  void (*record)(const Tree&, const Request&) = nullptr;

  [[nodiscard]] std::vector<Hook> hooks() const;
  // In a probe: answers one request, exactly as an external plugin would.
  void serve() const;
};

// The built-in plugin that runs the job's own stack for the leader. No configuration lists it.
inline constexpr const char* second_opinion_plugin = "second_opinion";

}  // namespace gpulaunch
