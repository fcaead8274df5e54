#include "launcher/node/monitors.hpp"

namespace gpulaunch {
namespace {

// A short job pays nothing for them, and a starting one has the driver to itself.
constexpr auto monitor_delay = 1s;
constexpr std::size_t most_told = 100;
constexpr std::size_t most_readings = 8;
constexpr std::size_t longest_reading = 200;

}  // namespace

void Monitors::start(const OnFindings& on_findings) {
  readings_.clear();
  told_.clear();
  if (node_.settings().job.watch == WatchLevel::off) return;
  for (auto& plugin : node_.plugins()) {
    if (plugin.has_hook(Hook::monitor)) running_.start(run(plugin, on_findings));
  }
}

Async<> Monitors::run(PluginRunner& plugin, OnFindings on_findings) {
  co_await pause_for(loop_, monitor_delay);
  const Publish publish = [&](const MonitorReply& reply) {
    readings_[plugin.name()] = reply.readings;
    Findings fresh;
    for (auto finding : reply.findings) {
      // An error stops a launch, and this one has started.
      finding.severity = std::max(finding.severity, Severity::warning);
      if (told_.size() < most_told && told_.insert(finding.id + finding.message).second)
        fresh.push_back(std::move(finding));
    }
    if (!fresh.empty()) on_findings(std::move(fresh));
  };
  const MonitorRequest request{node_.request_for(plugin)};
  co_await plugin.monitor(request, publish);
}

Strings Monitors::readings_for(const std::string& gpu) const {
  Strings words;
  for (const auto& [plugin, readings] : readings_) {
    for (const auto& reading : readings) {
      if ((reading.gpu.empty() || reading.gpu == gpu) && words.size() < most_readings)
        words.push_back(reading.text.substr(0, longest_reading));
    }
  }
  return words;
}

}  // namespace gpulaunch
