#include <fcntl.h>
#include <nvml.h>

#include <thread>

#include "launcher/sdk/probe.hpp"
#include "launcher/sdk/values.hpp"
#include "plugins/health/passive.hpp"

#define GPULAUNCH_ASK(function, ...) ask<decltype(function)>(GPULAUNCH_SPELL(function), __VA_ARGS__)

namespace gpulaunch::health {
namespace {

class GpuReader {
 public:
  GpuReader(const SharedLibrary& nvml, GpuReadings& readings, bool counts_errors = false)
      : nvml_(nvml), readings_(readings), counts_errors_(counts_errors) {}

  void read(const Gpu& gpu) {
    if (!GPULAUNCH_ASK(nvmlDeviceGetHandleByUUID, gpu.uuid.c_str(), &device_)) return;
    read_processes();
    if (!turn_to_whole(gpu)) return;
    read_memory_faults();
    // MIG turns NVLink off.
    if (!gpu.mig) {
      read_links();
      read_fabric();
    }
    readings_.recovery_action = static_cast<unsigned>(field(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION));
    if (counts_errors_) readings_.pcie_replays = field(NVML_FI_DEV_PCIE_REPLAY_COUNTER);
    readings_.sample = sample();
  }

  bool open_whole(const Gpu& gpu) {
    return GPULAUNCH_ASK(nvmlDeviceGetHandleByUUID, gpu.uuid.c_str(), &device_) && turn_to_whole(gpu);
  }

  GpuSample sample() {
    GpuSample now;
    // Under its first name, which every driver has and later headers deprecate.
    if (unsigned long long reasons = 0; ask<decltype(nvmlDeviceGetCurrentClocksEventReasons)>(
            "nvmlDeviceGetCurrentClocksThrottleReasons", device_, &reasons))
      now.clock_reasons = reasons;
    if (!GPULAUNCH_ASK(nvmlDeviceGetCurrPcieLinkWidth, device_, &now.pcie_width) ||
        !GPULAUNCH_ASK(nvmlDeviceGetMaxPcieLinkWidth, device_, &now.most_pcie_width))
      now.pcie_width = now.most_pcie_width = 0;
    GPULAUNCH_ASK(nvmlDeviceGetClockInfo, device_, NVML_CLOCK_SM, &now.clock_megahertz);
    GPULAUNCH_ASK(nvmlDeviceGetMaxClockInfo, device_, NVML_CLOCK_SM, &now.most_clock_megahertz);
    ask<nvmlReturn_t(nvmlDevice_t, nvmlTemperatureSensors_t, unsigned*)>("nvmlDeviceGetTemperature", device_,
                                                                         NVML_TEMPERATURE_GPU, &now.celsius);
    return now;
  }

  void touch(unsigned index) { GPULAUNCH_ASK(nvmlDeviceGetHandleByIndex_v2, index, &device_); }

  // Null where it has no Xid events.
  nvmlDevice_t subscribe(const Gpu& gpu, nvmlEventSet_t events) {
    const bool is_subscribed =
        open_whole(gpu) && GPULAUNCH_ASK(nvmlDeviceRegisterEvents, device_, nvmlEventTypeXidCriticalError, events);
    return is_subscribed ? device_ : nullptr;
  }

  nvmlEventSet_t make_event_set() {
    nvmlEventSet_t events = nullptr;
    return GPULAUNCH_ASK(nvmlEventSetCreate, &events) ? events : nullptr;
  }

  bool wait_for_event(nvmlEventSet_t events, nvmlEventData_t& event, Instant deadline) {
    return GPULAUNCH_ASK(nvmlEventSetWait_v2, events, &event, static_cast<unsigned>(poll_timeout(deadline)));
  }

 private:
  std::uint64_t field(unsigned id, unsigned link = 0) {
    nvmlFieldValue_t answer{.fieldId = id, .scopeId = link};
    if (!GPULAUNCH_ASK(nvmlDeviceGetFieldValues, device_, 1, &answer) || answer.nvmlReturn != NVML_SUCCESS) return 0;
    return answer.valueType == NVML_VALUE_TYPE_UNSIGNED_LONG_LONG ? answer.value.ullVal : answer.value.uiVal;
  }

  template <class Function, class... Arguments>
  bool ask(const char* name, Arguments... arguments) {
    try {
      const auto result = reinterpret_cast<Function*>(nvml_.symbol(name))(arguments...);
      readings_.lost = readings_.lost || result == NVML_ERROR_GPU_IS_LOST;
      readings_.needs_reset = readings_.needs_reset || result == NVML_ERROR_RESET_REQUIRED;
      return result == NVML_SUCCESS;
    } catch (const LibraryError&) {
      return false;  // an older driver
    }
  }

  // An instance has its own memory and processes, and the rest is the whole GPU's.
  bool turn_to_whole(const Gpu& gpu) {
    return !gpu.uuid.starts_with("MIG-") ||
           GPULAUNCH_ASK(nvmlDeviceGetDeviceHandleFromMigDeviceHandle, device_, &device_);
  }

  void read_memory_faults() {
    unsigned corrected = 0;
    unsigned uncorrected = 0;
    unsigned pending = 0;
    unsigned failed = 0;
    if (GPULAUNCH_ASK(nvmlDeviceGetRemappedRows, device_, &corrected, &uncorrected, &pending, &failed)) {
      readings_.remap_pending = pending != 0;
      readings_.remap_failed = failed != 0;
    }
    auto retiring = NVML_FEATURE_DISABLED;
    readings_.retirement_pending =
        GPULAUNCH_ASK(nvmlDeviceGetRetiredPagesPendingStatus, device_, &retiring) && retiring == NVML_FEATURE_ENABLED;
    if (unsigned long long count = 0; GPULAUNCH_ASK(nvmlDeviceGetTotalEccErrors, device_,
                                                    NVML_MEMORY_ERROR_TYPE_UNCORRECTED, NVML_VOLATILE_ECC, &count))
      readings_.uncorrected_errors = count;
  }

  void read_links() {
    for (unsigned link = 0; link < NVML_NVLINK_MAX_LINKS; ++link) {
      auto state = NVML_FEATURE_DISABLED;
      if (!GPULAUNCH_ASK(nvmlDeviceGetNvLinkState, device_, link, &state)) continue;
      const bool is_up = state == NVML_FEATURE_ENABLED;
      readings_.active_nvlinks = readings_.active_nvlinks.value_or(0) + (is_up ? 1 : 0);
      // The second replaces the first from Blackwell on.
      if (is_up && counts_errors_)
        readings_.nvlink_recoveries += field(NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY, link) +
                                       field(NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS, link);
      if (auto other_end = NVML_NVLINK_DEVICE_TYPE_UNKNOWN;
          is_up && readings_.active_nvlinks == 1 &&
          GPULAUNCH_ASK(nvmlDeviceGetNvLinkRemoteDeviceType, device_, link, &other_end))
        readings_.reaches_nvswitch = other_end == NVML_NVLINK_DEVICE_TYPE_SWITCH;
    }
  }

  void read_fabric() {
    nvmlGpuFabricInfo_v2_t fabric{.version = nvmlGpuFabricInfo_v2};
    if (!GPULAUNCH_ASK(nvmlDeviceGetGpuFabricInfoV, device_, reinterpret_cast<nvmlGpuFabricInfoV_t*>(&fabric))) return;
    if (fabric.state == NVML_GPU_FABRIC_STATE_COMPLETED && fabric.status != NVML_SUCCESS)
      readings_.fabric_problem = text("failed to join it (NVML error {})", static_cast<int>(fabric.status));
    if (fabric.state == NVML_GPU_FABRIC_STATE_NOT_STARTED || fabric.state == NVML_GPU_FABRIC_STATE_IN_PROGRESS)
      readings_.fabric_problem = "has not joined it";
    if (fabric.state != NVML_GPU_FABRIC_STATE_COMPLETED || fabric.status != NVML_SUCCESS) return;
    readings_.fabric_health = fabric.healthMask;
  }

  void read_processes() {
    std::vector<nvmlProcessInfo_t> listed(256);
    auto count = static_cast<unsigned>(listed.size());
    listed.resize(GPULAUNCH_ASK(nvmlDeviceGetComputeRunningProcesses_v3, device_, &count, listed.data()) ? count : 0);
    for (const auto& process : listed) {
      if (process.usedGpuMemory != static_cast<unsigned long long>(NVML_VALUE_NOT_AVAILABLE))
        readings_.processes.push_back(
            {process.pid, process.usedGpuMemory, read_attribute(text("/proc/{}/comm", process.pid))});
    }
    // Where the GPU's memory is a NUMA node, the kernel uses it too, and keeps the pages of processes that have ended.
    if (unsigned node = 0; GPULAUNCH_ASK(nvmlDeviceGetNumaNodeId, device_, &node)) return;
    // A desktop's memory is no stray job's. Asking for none of its processes succeeds only when there are none.
    unsigned displays = 0;
    nvmlMemory_v2_t memory{.version = nvmlMemory_v2};
    if (readings_.processes.empty() &&
        GPULAUNCH_ASK(nvmlDeviceGetGraphicsRunningProcesses_v3, device_, &displays, nullptr) &&
        GPULAUNCH_ASK(nvmlDeviceGetMemoryInfo_v2, device_, &memory))
      readings_.processes.push_back({0, memory.used});
  }

  const SharedLibrary& nvml_;
  GpuReadings& readings_;
  bool counts_errors_;
  nvmlDevice_t device_ = nullptr;
};

// "4,812,93511234,-;NVRM: Xid (PCI:0000:3b:00): 79, pid=..." or "...;NVRM: GPU 0000:3b:00.0: GPU has fallen off the
// bus." or "...;nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 30 ..."
std::optional<Xid> parse_xid(const std::string& record) {
  constexpr int fallen_off_the_bus = 79;
  constexpr std::size_t address_size = std::string_view("0000:3b:00").size();
  const auto fields = split(record.substr(0, record.find(';')), ',');
  const double seconds = fields.size() > 2 ? parse_number(fields[2]).value_or(0) / 1e6 : 0;
  const auto after = [&](std::string_view mark) {
    return contains(record, mark) ? record.substr(record.find(mark) + mark.size()) : "";
  };
  const bool of_switch = contains(record, ": SXid (");
  if (const auto rest = replace_all(after(of_switch ? ": SXid (" : "NVRM: Xid ("), "PCI:", ""); contains(rest, "): "))
    return Xid{lower(rest.substr(0, address_size)),
               static_cast<int>(std::strtol(&rest[rest.find("): ") + 3], nullptr, 10)), seconds,
               contains(rest, " Fatal ") || contains(rest, " Fatal,"), of_switch};
  if (const auto rest = after("NVRM: GPU "); contains(rest, "fallen off the bus"))
    return Xid{lower(rest.substr(0, address_size)), fallen_off_the_bus, seconds};
  return std::nullopt;
}

}  // namespace

std::vector<GpuReadings> read_gpus(const std::vector<Gpu>& gpus, bool all_visible, bool counts_errors) {
  std::vector<GpuReadings> all;
  try {
    const SharedLibrary nvml("libnvidia-ml.so.1");
    unsigned count = 0;
    if (GPULAUNCH_SYMBOL(nvml, nvmlInit_v2)() != NVML_SUCCESS) return all;
    for (const auto& gpu : gpus)
      GpuReader(nvml, all.emplace_back(GpuReadings{gpu_label(gpu), gpu.name, gpu.uuid}), counts_errors).read(gpu);
    if (!all_visible || std::ranges::any_of(all, &GpuReadings::lost) ||
        GPULAUNCH_SYMBOL(nvml, nvmlDeviceGetCount_v2)(&count) != NVML_SUCCESS)
      return all;
    for (unsigned index = 0; index < count; ++index) {
      GpuReadings readings{text("GPU {}", index)};
      GpuReader(nvml, readings).touch(index);
      if (readings.lost) all.push_back(readings);
    }
    return all;
  } catch (const LibraryError&) {
    return all;  // a container without the "utility" capability
  }
}

std::vector<std::vector<GpuSample>> sample_gpus(const std::vector<Gpu>& gpus, const std::function<bool()>& again) {
  std::vector<std::vector<GpuSample>> samples(gpus.size());
  try {
    const SharedLibrary nvml("libnvidia-ml.so.1");
    if (GPULAUNCH_SYMBOL(nvml, nvmlInit_v2)() != NVML_SUCCESS) return samples;
    GpuReadings unused;
    GpuReader reader(nvml, unused);
    while (again()) {
      for (std::size_t place = 0; place < gpus.size(); ++place) {
        if (reader.open_whole(gpus[place])) samples[place].push_back(reader.sample());
      }
    }
    return samples;
  } catch (const LibraryError&) {
    return samples;
  }
}

void follow_gpus(const std::vector<Gpu>& gpus, Duration pause, const OnXid& take) {
  try {
    const SharedLibrary nvml("libnvidia-ml.so.1");
    if (GPULAUNCH_SYMBOL(nvml, nvmlInit_v2)() != NVML_SUCCESS) return;
    GpuReadings unused;
    GpuReader reader(nvml, unused);
    auto* events = reader.make_event_set();
    std::map<nvmlDevice_t, const Gpu*> subscribed;
    for (const auto& gpu : gpus) subscribed[events != nullptr ? reader.subscribe(gpu, events) : nullptr] = &gpu;
    subscribed.erase(nullptr);
    // NVML clears large tables as it starts, and this process stays for the whole job.
    nvml.release_zero_pages();
    while (true) {
      take(nullptr, 0);
      const auto deadline = Clock::now() + pause;
      for (nvmlEventData_t event{};
           !subscribed.empty() && Clock::now() < deadline && reader.wait_for_event(events, event, deadline);) {
        if (subscribed.contains(event.device)) take(subscribed[event.device], static_cast<int>(event.eventData));
      }
      // With a lost GPU, the wait fails at once.
      std::this_thread::sleep_until(deadline);
    }
  } catch (const LibraryError&) {
    return;
  }
}

std::vector<Xid> read_xids() {
  const Fd log(::open("/dev/kmsg", O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  std::string content;
  std::array<char, 8192> record{};
  // EPIPE says that some records were overwritten, and the next read goes on.
  for (auto size = ::read(log.get(), record.data(), record.size()); size > 0 || (size < 0 && errno == EPIPE);
       size = ::read(log.get(), record.data(), record.size()))
    content.append(record.data(), std::max<ssize_t>(size, 0));
  std::vector<Xid> xids;
  for (const auto& line : split(content, '\n')) {
    if (const auto xid = contains(line, "NVRM: ") || contains(line, "SXid") ? parse_xid(line) : std::nullopt)
      xids.push_back(*xid);
  }
  return xids;
}

}  // namespace gpulaunch::health
