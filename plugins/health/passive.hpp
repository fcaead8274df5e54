// What NVML and the kernel's log say of the workers' GPUs.
#pragma once

#include "launcher/plugin/protocol.hpp"

namespace gpulaunch::health {

struct GpuProcess {
  unsigned pid = 0;
  std::uint64_t bytes = 0;
  std::string name;  // empty for one outside this container
};

// "Not supported" and every other error leave a field at its healthy value.
struct GpuReadings {
  std::string label;  // "GPU 3 (GPU-1a2b...)"
  std::string model;
  bool lost = false;
  bool needs_reset = false;
  unsigned recovery_action = 0;
  bool remap_pending = false;
  bool remap_failed = false;
  bool retirement_pending = false;
  std::uint64_t uncorrected_errors = 0;  // since the driver started
  std::uint64_t clock_reasons = 0;
  std::optional<int> active_nvlinks;
  unsigned pcie_width = 0;
  unsigned most_pcie_width = 0;
  std::string fabric_problem;
  std::vector<GpuProcess> processes;  // with pid 0 for memory that no visible process holds
};

struct Xid {
  std::string pci_address;  // without its function
  int code = 0;
  double seconds_since_boot = 0;
};

// For probes alone. `all_visible`: a GPU too lost to be listed would have been the job's.
std::vector<GpuReadings> read_gpus(const std::vector<Gpu>& gpus, bool all_visible);
// For probes alone. Empty when the log cannot be read.
std::vector<Xid> read_xids();

// These two do no I/O.
Findings judge_readings(const std::vector<GpuReadings>& gpus, const Json& settings, bool needs_cuda);
Findings judge_xids(const std::vector<Xid>& xids, const std::vector<Gpu>& gpus, const Json& settings,
                    double seconds_since_boot);

std::string gpu_label(const Gpu& gpu);

}  // namespace gpulaunch::health
