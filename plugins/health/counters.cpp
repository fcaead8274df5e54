#include "plugins/health/counters.hpp"

#include "launcher/sdk/machine.hpp"
#include "plugins/libs/grammars.hpp"

namespace gpulaunch::health {

Findings check_port_counters(const Request& request) {
  const auto in_use = user_setting("NCCL_IB_HCA", request.env, request.inventory);
  Findings findings;
  for (const auto& port : request.inventory.rdma_ports) {
    if (!in_use || !port.active || !nccl_list_selects(in_use->value, port.device, port.port)) continue;
    for (const auto& [name, count] : read_error_counters(Tree(request.job.sysroot), port)) {
      const auto before = port.error_counters.find(name);
      if (before == port.error_counters.end() ||
          static_cast<double>(count - before->second) < request.settings.at("port_error_growth").get<double>())
        continue;
      findings.push_back(
          {"health.port_errors", Severity::warning,
           text("{} of RDMA port {} grew from {} to {} during the checks", name, port.name(), before->second, count),
           "check that port's cable, transceiver and switch port"});
    }
  }
  return findings;
}

}  // namespace gpulaunch::health
