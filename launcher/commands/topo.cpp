#include "launcher/base/ranges.hpp"
#include "launcher/commands/commands.hpp"
#include "launcher/inventory/gpus.hpp"
#include "launcher/inventory/pci.hpp"
#include "launcher/inventory/system.hpp"
#include "launcher/report/json_report.hpp"
#include "launcher/report/topology.hpp"

namespace gpulaunch {

std::string show_topology(const Settings& settings, const Environment& env) {
  const Tree tree(settings.sysroot);
  LaunchState state;
  state.host = host_name();
  auto& inventory = state.inventory = discover_hardware(tree, env);
  if (tree.is_live()) {
    const auto found = discover_gpus_afresh(env, Clock::now() + from_seconds(settings.checks.timeout_seconds));
    inventory.driver = found.driver;
    inventory.gpus = found.gpus;
  }
  const auto gpus = place_gpus(inventory, describe_pci_gpus(tree, inventory.pci));
  if (!settings.reports.json) return topology_tables(inventory, gpus);
  state.ending = message::End();
  auto report = json_report(state);
  report["topology"] = gpus;
  return dump_json(report, 2) + '\n';
}

}  // namespace gpulaunch
