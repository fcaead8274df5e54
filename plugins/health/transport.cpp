#include "plugins/health/transport.hpp"

#include "launcher/sdk/values.hpp"

namespace gpulaunch::health {

bool uses_gpudirect(const NcclChoices& choices) {
  return std::ranges::any_of(choices.transports, [](const std::string& name) { return name.ends_with("/GDRDMA"); });
}

Findings confirm_transport(const DecideRequest& request, const std::vector<NodeChoices>& nodes) {
  const auto* verdict = find_by(request.checks, &PluginSummary::plugin, "network");
  if (verdict == nullptr || !verdict->details.is_object() || !verdict->details.value("rdma", false)) return {};
  const auto transport = verdict->details.value("transport", "");
  const auto provider = verdict->details.value("provider", "");
  const auto severity = request.job.require_rdma ? Severity::error : Severity::warning;
  Findings findings;
  for (const auto& [host, choices] : nodes) {
    const bool other_provider =
        !provider.empty() && !choices.provider.empty() && !choices.provider.starts_with(provider);
    const bool used_the_network =
        std::ranges::any_of(choices.transports, [](const std::string& name) { return name.starts_with("NET/"); });
    if (choices.network == "Socket" || other_provider) {
      findings.push_back(
          proven({"health.wrong_transport", severity,
                  text("the job was to use {}, but NCCL chose {}{}", transport.empty() ? "RDMA" : transport,
                       other_provider ? text("libfabric's {} provider", choices.provider) : "TCP sockets",
                       choices.first_warning.empty() ? "" : ". NCCL says: " + choices.first_warning),
                  "NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,NET shows why it passed the transport over", host}));
    } else if (choices.network.empty()) {
      findings.push_back({"health.transport_unconfirmed", Severity::skipped,
                          "the check of NCCL's transport: its log does not name one", "", host});
    } else if (used_the_network && !uses_gpudirect(choices)) {
      findings.push_back({"health.gpudirect_off", Severity::note,
                          "NCCL does not use GPUDirect RDMA, so data is copied through the host's memory",
                          "`gpulaunch topo` shows whether each GPU has a NIC under its own PCI switch", host});
    }
  }
  return findings;
}

}  // namespace gpulaunch::health
