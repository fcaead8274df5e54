#include "launcher/report/json_report.hpp"

#include "launcher/report/text_report.hpp"

namespace gpulaunch {

Json json_report(const LaunchState& state) {
  Json report{{"version", 1},
              {"gpulaunch", GPULAUNCH_VERSION},
              {"node", {{"host", state.host}, {"workers", state.workers}, {"rank", nullptr}}},
              {"job", nullptr},
              {"env", state.variables},
              {"findings", state.findings},
              {"checks", state.summaries},
              {"inventory", state.inventory},
              {"status", nullptr},
              {"reason", nullptr},
              {"failure", nullptr},
              {"causes", Json::array()},
              {"stop", nullptr},
              {"seconds_spent", nullptr}};
  if (const auto& place = state.place) {
    report["node"]["rank"] = place->node_rank;
    report["job"] = {{"id", place->run_id}, {"nodes", place->nodes}, {"world_size", place->world_size}};
  }
  if (const auto& ending = state.ending) {
    report["status"] = ending->status;
    report["reason"] = ending->reason;
    report["failure"] = ending->failure;
    report["causes"] = ending->causes;
    report["stop"] = ending->stop;
    report["seconds_spent"] = ending->spent;
  }
  return report;
}

Json torchelastic_error(const LaunchState& state, std::time_t now) {
  const auto ending = state.ending.value_or(message::End());
  const auto failure = ending.failure.value_or(Failure());
  const auto lines = describe_cause(state);
  const auto headline = lines.empty() ? "" : lines.front();
  return {{"message",
           {{"message", failure.exception.empty() ? headline : failure.exception},
            {"errorCode", failure.signal != 0 ? -failure.signal : ending.status},
            {"extraInfo", {{"py_callstack", failure.output}, {"timestamp", std::to_string(now)}}}}}};
}

}  // namespace gpulaunch
