// What NVML and the kernel's log say of the workers' GPUs.
#pragma once

#include <functional>

#include "launcher/sdk/hooks.hpp"

namespace gpulaunch::health {

struct GpuProcess {
  unsigned pid = 0;
  std::uint64_t bytes = 0;
  std::string name;  // empty for one outside this container
};

// The readings that change from moment to moment, and with the load.
struct GpuSample {
  std::uint64_t clock_reasons = 0;
  unsigned pcie_width = 0;
  unsigned most_pcie_width = 0;
  unsigned clock_megahertz = 0;
  unsigned most_clock_megahertz = 0;
  unsigned celsius = 0;
};

// "Not supported" and every other error leave a field at its healthy value.
struct GpuReadings {
  std::string label;  // "GPU 3 (GPU-1a2b...)"
  std::string model;
  std::string uuid;
  bool lost = false;
  bool needs_reset = false;
  unsigned recovery_action = 0;
  bool remap_pending = false;
  bool remap_failed = false;
  bool retirement_pending = false;
  std::uint64_t uncorrected_errors = 0;  // since the driver started
  GpuSample sample;
  std::optional<int> active_nvlinks;
  std::uint64_t nvlink_recoveries = 0;  // these two since the driver started
  std::uint64_t pcie_replays = 0;
  bool reaches_nvswitch = false;
  std::string fabric_problem;
  unsigned fabric_health = 0;         // NVML's mask
  std::vector<GpuProcess> processes;  // with pid 0 for memory that no visible process holds
};

struct Xid {
  std::string pci_address;  // without its function
  int code = 0;
  double seconds_since_boot = 0;
  bool says_fatal = false;
  bool of_switch = false;  // an SXid
};

// For probes alone. `all_visible`: a GPU too lost to be listed would have been the job's. `counts_errors`: of
// its links, which takes a query for each.
std::vector<GpuReadings> read_gpus(const std::vector<Gpu>& gpus, bool all_visible, bool counts_errors = false);
// For probes alone. Samples each GPU, for as long as `again` says so.
std::vector<std::vector<GpuSample>> sample_gpus(const std::vector<Gpu>& gpus, const std::function<bool()>& again);
// For probes alone. Calls `take` with each Xid of these GPUs as it comes, and with none at every pause. Never returns,
// unless NVML does not start.
using OnXid = std::function<void(const Gpu* gpu, int code)>;
void follow_gpus(const std::vector<Gpu>& gpus, Duration pause, const OnXid& take);
// For probes alone. Empty when the log cannot be read.
std::vector<Xid> read_xids();

// These do no I/O.
Findings judge_readings(const std::vector<GpuReadings>& gpus, const Json& settings, bool needs_cuda);
Findings judge_xids(const std::vector<Xid>& xids, const std::vector<Gpu>& gpus, const Json& settings,
                    double seconds_since_boot);
// One sample proves nothing: an idle link narrows, and a change of clock shows as a slowdown.
bool looks_suspect(const GpuSample& sample);
// "heat", "the power brake"
Strings slowdowns_in(const GpuSample& sample);
std::optional<Finding> judge_clocks(const Gpu& gpu, std::vector<GpuSample> samples);
// Only for samples of a time in which the GPU had work.
std::optional<Finding> judge_pcie_width(const Gpu& gpu, const std::vector<GpuSample>& samples);

inline constexpr const char* reset_cure = "drain the node and reset that GPU (nvidia-smi -r), or reboot";
std::string gpu_label(const Gpu& gpu);

}  // namespace gpulaunch::health
