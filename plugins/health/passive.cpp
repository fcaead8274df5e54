#include "plugins/health/passive.hpp"

#include "launcher/sdk/values.hpp"

namespace gpulaunch::health {
namespace {

// Idling, a power cap and clocks that were set on purpose are not among them.
constexpr auto slowdowns = std::to_array<std::pair<std::uint64_t, const char*>>(
    {{0x8, "a hardware slowdown"}, {0x20, "heat"}, {0x40, "heat, in hardware"}, {0x80, "the power brake"}});

std::string recovery_needed(const GpuReadings& gpu) {
  constexpr std::array actions{"", "a reset", "a reboot of the node", "its peer traffic drained",
                               "to be drained and reset"};
  if (gpu.recovery_action >= actions.size()) return text("recovery action {}", gpu.recovery_action);
  return gpu.recovery_action == 0 && gpu.needs_reset ? "a reset" : actions.at(gpu.recovery_action);
}

// The mask has fields, in which 0 is "unknown". A healthy one is not zero.
Strings fabric_faults(unsigned mask) {
  constexpr std::array flags{"degraded bandwidth", "a route in recovery", "an unhealthy route",
                             "a recovery from an access timeout"};
  constexpr unsigned is_true = 1;
  constexpr unsigned is_configured_right = 1;
  Strings faults;
  for (const auto* flag : flags) {
    if ((mask & 0x3U) == is_true) faults.emplace_back(flag);
    mask >>= 2U;
  }
  if (const auto code = mask & 0xfU; code > is_configured_right)
    faults.push_back(text("a wrong configuration (code {})", code));
  return faults;
}

// What its peers have. On a PCIe card, no link at all only means that it has no bridge.
int expected_nvlinks(const GpuReadings& gpu, const std::vector<GpuReadings>& gpus) {
  int most = 0;
  bool wired_on_board = contains(gpu.model, "SXM") || contains(gpu.model, "HBM");
  for (const auto& peer : gpus) {
    if (peer.model != gpu.model) continue;
    most = std::max(most, peer.active_nvlinks.value_or(0));
    wired_on_board = wired_on_board || peer.reaches_nvswitch;
  }
  return wired_on_board || gpu.active_nvlinks > 0 ? most : 0;
}

// NVLink 5's Xids and a switch's SXids are mostly harmless, and each line says whether it is.
bool is_serious(const Xid& xid, const std::vector<int>& listed) {
  if (xid.of_switch) return xid.says_fatal;
  return has(listed, xid.code) || (xid.code >= 144 && xid.code <= 150 && xid.says_fatal);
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
  warn_if(gpu.active_nvlinks && gpu.active_nvlinks < usual_nvlinks, "health.nvlink_down",
          text("has {} NVLinks up, and others here have {}", gpu.active_nvlinks.value_or(0), usual_nvlinks),
          reset_cure);
  warn_if(!gpu.fabric_problem.empty(), "health.nvlink_fabric", "is on an NVLink fabric, and " + gpu.fabric_problem,
          "check nvidia-fabricmanager on the host");
  const auto faults = fabric_faults(gpu.fabric_health);
  warn_if(!faults.empty(), "health.nvlink_fabric", "is on an NVLink fabric that reports " + join(faults, " and "),
          "check the fabric's health with nvidia-smi -q, and the NVLink switches' logs");
  for (const auto& [pid, bytes, name] : gpu.processes) {
    const auto holder =
        pid == 0 ? "a process outside this container" : text("pid {}{}", pid, name.empty() ? "" : " (" + name + ")");
    warn_if(static_cast<double>(bytes >> 20U) >= settings.at("stray_megabytes").get<double>(), "health.memory_held",
            text("has {} MiB held by {}", bytes >> 20U, holder), "end it, if it is left over from an earlier job");
  }
}

}  // namespace

std::string gpu_label(const Gpu& gpu) { return text("{} ({})", gpu.label(), gpu.uuid); }

Findings judge_readings(const std::vector<GpuReadings>& gpus, const Json& settings, bool needs_cuda) {
  Findings findings;
  for (const auto& gpu : gpus) {
    if (gpu.lost) {
      findings.push_back({"health.gpu_lost", needs_cuda ? Severity::error : Severity::warning,
                          gpu.label + " has fallen off the bus",
                          "reboot the node; if it happens again, have the GPU reseated or replaced"});
      continue;
    }
    judge_gpu(gpu, expected_nvlinks(gpu, gpus), settings, findings);
  }
  return findings;
}

Findings judge_xids(const std::vector<Xid>& xids, const std::vector<Gpu>& gpus, const Json& settings,
                    double seconds_since_boot) {
  const auto listed = settings.at("xids").get<std::vector<int>>();
  Findings findings;
  const auto report = [&](const char* kind, const std::string& device, const std::string& cure, auto is_its_own) {
    Strings codes;
    double minutes_ago = 0;
    for (const auto& xid : xids) {
      const double age = seconds_since_boot - xid.seconds_since_boot;
      if (!is_its_own(xid) || !is_serious(xid, listed) || age > 3600 * settings.at("xid_hours").get<double>()) continue;
      add_once(codes, std::to_string(xid.code));
      minutes_ago = std::max(age, 0.0) / 60;
    }
    if (codes.empty()) return;
    findings.push_back(
        {"health.xid", Severity::warning,
         text("the kernel logged {} {} for {}, last {:.0f} minutes ago", kind, join(codes, ", "), device, minutes_ago),
         "unless it has been reset since: " + cure});
  };
  for (const auto& gpu : gpus) {
    report("Xid", gpu_label(gpu), reset_cure,
           [&](const Xid& xid) { return !xid.of_switch && gpu.pci_address.starts_with(xid.pci_address); });
  }
  if (!gpus.empty())
    report("the fatal SXid", "an NVSwitch of this node", "drain the node and reboot it", std::mem_fn(&Xid::of_switch));
  return findings;
}

Strings slowdowns_in(const GpuSample& sample) {
  Strings reasons;
  for (const auto& [bit, reason] : slowdowns) {
    if ((sample.clock_reasons & bit) != 0) reasons.emplace_back(reason);
  }
  return reasons;
}

bool looks_suspect(const GpuSample& sample) {
  return sample.pcie_width < sample.most_pcie_width || !slowdowns_in(sample).empty();
}

std::optional<Finding> judge_clocks(const Gpu& gpu, std::vector<GpuSample> samples) {
  constexpr std::uint64_t idling = 0x1;
  constexpr int several = 3;
  const auto is_idle = [](const GpuSample& sample) { return (sample.clock_reasons & idling) != 0; };
  if (!std::ranges::all_of(samples, is_idle)) std::erase_if(samples, is_idle);
  Strings reasons;
  for (const auto& slowdown : slowdowns) {
    const auto seen = std::ranges::count_if(
        samples, [&](const GpuSample& sample) { return (sample.clock_reasons & slowdown.first) != 0; });
    if (seen >= several && 2 * seen > std::ssize(samples)) reasons.emplace_back(slowdown.second);
  }
  if (reasons.empty()) return std::nullopt;
  return Finding{"health.gpu_throttled", Severity::warning,
                 text("{} is slowed by {}", gpu_label(gpu), join(reasons, " and ")),
                 "check its cooling and power supply"};
}

std::optional<Finding> judge_pcie_width(const Gpu& gpu, const std::vector<GpuSample>& samples) {
  const auto widest = std::ranges::max_element(samples, {}, &GpuSample::pcie_width);
  if (widest == samples.end() || widest->pcie_width == 0 || widest->pcie_width >= widest->most_pcie_width)
    return std::nullopt;
  return Finding{"health.pcie_narrow", Severity::warning,
                 text("{} has a PCIe link of x{}, and could have x{}", gpu_label(gpu), widest->pcie_width,
                      widest->most_pcie_width),
                 "reseat the card, unless its slot is that narrow"};
}

}  // namespace gpulaunch::health
