#include "plugins/health/passive.hpp"

#include "launcher/base/ranges.hpp"

namespace gpulaunch::health {
namespace {

constexpr const char* reset_cure = "drain the node and reset that GPU (nvidia-smi -r), or reboot";

// Idling, a power cap and clocks that were set on purpose are not among them.
constexpr auto slowdowns = std::to_array<std::pair<std::uint64_t, const char*>>(
    {{0x8, "a hardware slowdown"}, {0x20, "heat"}, {0x40, "heat, in hardware"}, {0x80, "the power brake"}});

std::string recovery_needed(const GpuReadings& gpu) {
  constexpr std::array actions{"", "a reset", "a reboot of the node", "its peer traffic drained",
                               "to be drained and reset"};
  if (gpu.recovery_action >= actions.size()) return text("recovery action {}", gpu.recovery_action);
  return gpu.recovery_action == 0 && gpu.needs_reset ? "a reset" : actions.at(gpu.recovery_action);
}

void judge_gpu(const GpuReadings& gpu, int usual_nvlinks, const Json& settings, Findings& findings) {
  const auto warn_if = [&](bool condition, const char* id, const std::string& what, const std::string& cure) {
    if (condition) findings.push_back({id, Severity::warning, text("{} {}", gpu.label, what), cure});
  };
  const auto recovery = recovery_needed(gpu);
  warn_if(!recovery.empty(), "health.gpu_needs_recovery", "needs " + recovery + ", says the driver", reset_cure);
  warn_if(gpu.remap_failed, "health.memory_failing", "could not remap a bad row of its memory",
          "have the GPU replaced");
  warn_if(gpu.remap_pending || gpu.retirement_pending, "health.memory_failing",
          "has bad memory that is still in use until a reset", reset_cure);
  warn_if(static_cast<double>(gpu.uncorrected_errors) >= settings.at("uncorrected_ecc_errors").get<double>(),
          "health.ecc_errors",
          text("has had {} since the driver started",
               counted(static_cast<std::int64_t>(gpu.uncorrected_errors), "uncorrectable memory error")),
          reset_cure);
  Strings reasons;
  for (const auto& [bit, reason] : slowdowns) {
    if ((gpu.clock_reasons & bit) != 0) reasons.emplace_back(reason);
  }
  warn_if(!reasons.empty(), "health.gpu_throttled", "is slowed by " + join(reasons, " and "),
          "check its cooling and power supply");
  warn_if(gpu.active_nvlinks && gpu.active_nvlinks < usual_nvlinks, "health.nvlink_down",
          text("has {} NVLinks up, and others here have {}", gpu.active_nvlinks.value_or(0), usual_nvlinks),
          reset_cure);
  warn_if(gpu.pcie_width > 0 && gpu.pcie_width < gpu.most_pcie_width, "health.pcie_narrow",
          text("has a PCIe link of x{}, and could have x{}", gpu.pcie_width, gpu.most_pcie_width),
          "reseat the card, unless its slot is that narrow");
  warn_if(!gpu.fabric_problem.empty(), "health.nvlink_fabric", "is on an NVLink fabric, and " + gpu.fabric_problem,
          "check nvidia-fabricmanager on the host");
  for (const auto& [pid, bytes, name] : gpu.processes) {
    const auto holder =
        pid == 0 ? "a process outside this container" : text("pid {}{}", pid, name.empty() ? "" : " (" + name + ")");
    warn_if(static_cast<double>(bytes >> 20U) >= settings.at("stray_megabytes").get<double>(), "health.memory_held",
            text("has {} MiB held by {}", bytes >> 20U, holder), "end it, if it is left over from an earlier job");
  }
}

}  // namespace

std::string gpu_label(const Gpu& gpu) {
  return text("GPU {} ({})", gpu.nvml_index ? std::to_string(*gpu.nvml_index) : gpu.selector, gpu.uuid);
}

Findings judge_readings(const std::vector<GpuReadings>& gpus, const Json& settings, bool needs_cuda) {
  Findings findings;
  for (const auto& gpu : gpus) {
    if (gpu.lost) {
      findings.push_back({"health.gpu_lost", needs_cuda ? Severity::error : Severity::warning,
                          gpu.label + " has fallen off the bus",
                          "reboot the node; if it happens again, have the GPU reseated or replaced"});
      continue;
    }
    int usual_nvlinks = 0;
    for (const auto& peer : gpus) {
      if (peer.model == gpu.model) usual_nvlinks = std::max(usual_nvlinks, peer.active_nvlinks.value_or(0));
    }
    judge_gpu(gpu, usual_nvlinks, settings, findings);
  }
  return findings;
}

Findings judge_xids(const std::vector<Xid>& xids, const std::vector<Gpu>& gpus, const Json& settings,
                    double seconds_since_boot) {
  const auto serious = settings.at("xids").get<std::vector<int>>();
  Findings findings;
  for (const auto& gpu : gpus) {
    Strings codes;
    double minutes_ago = 0;
    for (const auto& xid : xids) {
      const double age = seconds_since_boot - xid.seconds_since_boot;
      if (!gpu.pci_address.starts_with(xid.pci_address) || !has(serious, xid.code) ||
          age > 3600 * settings.at("xid_hours").get<double>())
        continue;
      add_once(codes, std::to_string(xid.code));
      minutes_ago = std::max(age, 0.0) / 60;
    }
    if (codes.empty()) continue;
    findings.push_back({"health.xid", Severity::warning,
                        text("the kernel logged Xid {} for {}, last {:.0f} minutes ago", join(codes, ", "),
                             gpu_label(gpu), minutes_ago),
                        text("unless it has been reset since: {}", reset_cure)});
  }
  return findings;
}

}  // namespace gpulaunch::health
