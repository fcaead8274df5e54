#pragma once

#include <functional>
#include <string>
#include <vector>

#include "launcher/inventory/tree.hpp"
#include "launcher/plugin/protocol.hpp"

namespace gpulaunch {

// Offers a value to the group and waits for theirs. Once in a measurement, in a round that has `exchange`.
using Exchange = std::function<Exchanged(const Json&)>;

struct HookHandler {
  Hook hook = Hook::describe;
  // Exactly one is set. A pure handler runs in the agent and must do no I/O; the other kind gets a probe.
  Reply (*pure)(const Request&) = nullptr;
  Reply (*in_probe)(const Request&, const Exchange&) = nullptr;
};

struct BuiltinPlugin {
  std::string name;
  std::vector<HookHandler> handlers;
  // Throws UsageError for a fault in the plugin's files in the site's directory.
  void (*check_site)(const JobInfo&) = nullptr;
  // Reads through the tree all that the plugin would, so that a snapshot holds it.
  void (*record)(const Tree&, const Request&) = nullptr;
};

// A plugin as the configuration names it.
struct PluginSpec {
  std::string name;
  Strings command;  // empty for a built-in one
  Json settings = Json::object();
  std::optional<double> timeout;
  bool required = false;  // its own breakage stops the launch
};

// For diagnose: a finding about the failed worker's node, made once for each console.
Reply about_the_failure(const Request& request, std::optional<Finding> finding);

// In a probe: answers one request, exactly as an external plugin would.
void serve_plugin(const BuiltinPlugin& plugin);

}  // namespace gpulaunch
