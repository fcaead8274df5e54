#include "launcher/inventory/gpus.hpp"

#include <cuda.h>
#include <nvml.h>

#include <array>
#include <thread>

#include "launcher/base/files.hpp"
#include "launcher/base/shared_library.hpp"
#include "launcher/process/probe.hpp"

namespace gpulaunch {
namespace {

std::string uuid_text(const CUuuid& uuid) {
  std::string digits;
  for (int i = 0; i < 16; ++i) {
    if (i == 4 || i == 6 || i == 8 || i == 10) digits += '-';
    digits += text("{:02x}", static_cast<unsigned>(static_cast<unsigned char>(uuid.bytes[i])));
  }
  return digits;
}

// Returns the first error of any query.
CUresult describe_gpu(const SharedLibrary& cuda, int ordinal, Gpu& gpu) {
  CUresult first_error = CUDA_SUCCESS;
  const auto note = [&](CUresult result) { first_error = first_error != CUDA_SUCCESS ? first_error : result; };
  CUdevice device = 0;
  CUuuid uuid{};
  std::array<char, 256> name{};
  std::array<char, 32> bus{};
  std::size_t memory = 0;
  const auto attribute = GPULAUNCH_SYMBOL(cuda, cuDeviceGetAttribute);
  note(GPULAUNCH_SYMBOL(cuda, cuDeviceGet)(&device, ordinal));
  note(GPULAUNCH_SYMBOL(cuda, cuDeviceGetUuid)(&uuid, device));
  note(GPULAUNCH_SYMBOL(cuda, cuDeviceGetName)(name.data(), name.size() - 1, device));
  note(GPULAUNCH_SYMBOL(cuda, cuDeviceGetPCIBusId)(bus.data(), bus.size() - 1, device));
  note(GPULAUNCH_SYMBOL(cuda, cuDeviceTotalMem)(&memory, device));
  note(attribute(&gpu.compute_major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device));
  note(attribute(&gpu.compute_minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device));
  gpu.uuid = "GPU-" + uuid_text(uuid);
  gpu.name = name.data();
  gpu.pci_address = lower(bus.data());
  gpu.memory_bytes = memory;
  return first_error;
}

void ask_cuda(const Environment& env, GpuDiscovery& found) {
  const SharedLibrary cuda("libcuda.so.1");
  auto& driver = found.driver;
  driver.library = real_path(cuda.path());
  driver.state = DriverState::failed;
  const auto started = Clock::now();
  driver.error = GPULAUNCH_SYMBOL(cuda, cuInit)(0);
  found.start_seconds = to_seconds(Clock::now() - started);
  GPULAUNCH_SYMBOL(cuda, cuDriverGetVersion)(&driver.cuda_version);
  int count = 0;
  if (driver.error == CUDA_SUCCESS) driver.error = GPULAUNCH_SYMBOL(cuda, cuDeviceGetCount)(&count);
  const auto selectors = split_list(value_of(env, "CUDA_VISIBLE_DEVICES"), ',');
  std::vector<Gpu> gpus(count);
  for (int i = 0; i < count && driver.error == CUDA_SUCCESS; ++i) {
    gpus[i].selector = i < std::ssize(selectors) ? selectors[i] : std::to_string(i);
    gpus[i].ordinal = i;
    driver.error = describe_gpu(cuda, i, gpus[i]);
  }
  if (driver.error != CUDA_SUCCESS) return;
  driver.state = DriverState::ready;
  found.gpus = std::move(gpus);
}

// NVML has its own order and sees every GPU, so the UUID is the only thing that the two share.
void ask_nvml(GpuDiscovery& found) {
  const SharedLibrary nvml("libnvidia-ml.so.1");
  unsigned count = 0;
  if (GPULAUNCH_SYMBOL(nvml, nvmlInit_v2)() != NVML_SUCCESS) return;
  if (GPULAUNCH_SYMBOL(nvml, nvmlDeviceGetCount_v2)(&count) != NVML_SUCCESS) return;
  found.driver.nvml_gpus = static_cast<int>(count);
  const auto by_uuid = GPULAUNCH_SYMBOL(nvml, nvmlDeviceGetHandleByUUID);
  for (auto& gpu : found.gpus) {
    nvmlDevice_t device = nullptr;
    if (by_uuid(gpu.uuid.c_str(), &device) != NVML_SUCCESS) {
      const auto instance = "MIG" + gpu.uuid.substr(3);
      gpu.mig = by_uuid(instance.c_str(), &device) == NVML_SUCCESS;
      if (gpu.mig) gpu.uuid = instance;
      continue;
    }
    unsigned index = 0;
    unsigned mode = 0;
    unsigned pending = 0;
    if (GPULAUNCH_SYMBOL(nvml, nvmlDeviceGetIndex)(device, &index) == NVML_SUCCESS) gpu.nvml_index = index;
    gpu.mig = GPULAUNCH_SYMBOL(nvml, nvmlDeviceGetMigMode)(device, &mode, &pending) == NVML_SUCCESS &&
              mode == NVML_DEVICE_MIG_ENABLE;
  }
}

void ask_nvlink_domains(std::vector<Gpu>& gpus) {
  const SharedLibrary nvml("libnvidia-ml.so.1");
  for (auto& gpu : gpus) {
    nvmlDevice_t device = nullptr;
    nvmlGpuFabricInfo_v2_t fabric{.version = nvmlGpuFabricInfo_v2};
    auto* const answer = reinterpret_cast<nvmlGpuFabricInfoV_t*>(&fabric);
    if (GPULAUNCH_SYMBOL(nvml, nvmlDeviceGetHandleByUUID)(gpu.uuid.c_str(), &device) != NVML_SUCCESS ||
        GPULAUNCH_SYMBOL(nvml, nvmlDeviceGetGpuFabricInfoV)(device, answer) != NVML_SUCCESS ||
        fabric.state != NVML_GPU_FABRIC_STATE_COMPLETED || fabric.status != NVML_SUCCESS) {
      continue;
    }
    // As NCCL has it: a UUID of zeros says that NVLink ends at this host.
    std::string cluster;
    for (const unsigned byte : fabric.clusterUuid) cluster += text("{:02x}", byte);
    if (cluster.find_first_not_of('0') != std::string::npos)
      gpu.nvlink_domain = text("{}.{}", cluster, fabric.cliqueId);
  }
}

// True only when it is on for all of them.
std::optional<bool> ask_persistence_mode(const std::vector<Gpu>& gpus) {
  const SharedLibrary nvml("libnvidia-ml.so.1");
  for (const auto& gpu : gpus) {
    nvmlDevice_t device = nullptr;
    nvmlEnableState_t mode{};
    if (GPULAUNCH_SYMBOL(nvml, nvmlDeviceGetHandleByUUID)(gpu.uuid.c_str(), &device) != NVML_SUCCESS ||
        GPULAUNCH_SYMBOL(nvml, nvmlDeviceGetPersistenceMode)(device, &mode) != NVML_SUCCESS) {
      return std::nullopt;
    }
    if (mode == NVML_FEATURE_DISABLED) return false;
  }
  return true;
}

unsigned fabric_state_of(const SharedLibrary& nvml, nvmlDevice_t device) {
  try {
    nvmlGpuFabricInfo_v2_t info{.version = nvmlGpuFabricInfo_v2};
    const auto result =
        GPULAUNCH_SYMBOL(nvml, nvmlDeviceGetGpuFabricInfoV)(device, reinterpret_cast<nvmlGpuFabricInfoV_t*>(&info));
    return result == NVML_SUCCESS ? info.state : NVML_GPU_FABRIC_STATE_NOT_SUPPORTED;
  } catch (const LibraryError&) {
    // Drivers before R550 have only the call that later headers deprecate.
    nvmlGpuFabricInfo_t info{};
    const auto ask = reinterpret_cast<nvmlReturn_t (*)(nvmlDevice_t, nvmlGpuFabricInfo_t*)>(
        nvml.symbol("nvmlDeviceGetGpuFabricInfo"));
    return ask(device, &info) == NVML_SUCCESS ? info.state : NVML_GPU_FABRIC_STATE_NOT_SUPPORTED;
  }
}

// Of the GPU that is furthest behind.
std::string ask_fabric_state(int gpus) {
  const SharedLibrary nvml("libnvidia-ml.so.1");
  constexpr std::array names{"", "not started", "in progress", "completed"};
  auto least = static_cast<unsigned>(names.size());
  for (int index = 0; index < gpus; ++index) {
    nvmlDevice_t device = nullptr;
    if (GPULAUNCH_SYMBOL(nvml, nvmlDeviceGetHandleByIndex_v2)(index, &device) != NVML_SUCCESS) continue;
    if (const auto state = fabric_state_of(nvml, device); state != NVML_GPU_FABRIC_STATE_NOT_SUPPORTED)
      least = std::min(least, state);
  }
  return least < names.size() ? names.at(least) : "";
}

// NVML has no event for it.
void wait_for_fabric(GpuDiscovery& found, const Environment& env, Duration timeout) {
  const auto deadline = Clock::now() + timeout;
  auto& state = found.driver.nvlink_fabric = ask_fabric_state(found.driver.nvml_gpus);
  for (; state == "in progress" && Clock::now() < deadline; state = ask_fabric_state(found.driver.nvml_gpus))
    std::this_thread::sleep_for(100ms);
  if (state == "completed" && timeout > Duration()) found = discover_gpus_afresh(env, deadline + timeout);
}

}  // namespace

GpuDiscovery discover_gpus(const Environment& env, Duration fabric_timeout) {
  GpuDiscovery found;
  try {
    ask_cuda(env, found);
  } catch (const LibraryError& error) {
    found.driver.problem = error.what();
  }
  try {
    ask_nvml(found);
    if (found.driver.error == CUDA_ERROR_SYSTEM_NOT_READY) wait_for_fabric(found, env, fabric_timeout);
    if (!found.gpus.empty()) found.driver.persistence_mode = ask_persistence_mode(found.gpus);
    // Last, since drivers before R550 lack the call.
    ask_nvlink_domains(found.gpus);
  } catch (const LibraryError&) {
    // CUDA works without NVML, as in a container that lacks the "utility" capability.
    return found;
  }
  return found;
}

GpuDiscovery discover_gpus_afresh(const Environment& env, Instant deadline) {
  Helper probe(probe_command("gpus"), env);
  if (const auto answer = probe.next_line(deadline)) return parse_json(*answer).get<GpuDiscovery>();
  GpuDiscovery failed;
  failed.driver.state = Clock::now() >= deadline ? DriverState::hung : DriverState::crashed;
  failed.driver.problem = probe.end();
  return failed;
}

}  // namespace gpulaunch
