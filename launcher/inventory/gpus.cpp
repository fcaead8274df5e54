#include "launcher/inventory/gpus.hpp"

#include <cuda.h>
#include <nvml.h>

#include <array>

#include "launcher/base/files.hpp"
#include "launcher/base/shared_library.hpp"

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
  driver.error = GPULAUNCH_SYMBOL(cuda, cuInit)(0);
  GPULAUNCH_SYMBOL(cuda, cuDriverGetVersion)(&driver.cuda_version);
  int count = 0;
  if (driver.error == CUDA_SUCCESS) driver.error = GPULAUNCH_SYMBOL(cuda, cuDeviceGetCount)(&count);
  const auto selectors = split_list(value_of(env, "CUDA_VISIBLE_DEVICES"), ',');
  std::vector<Gpu> gpus(count);
  for (int i = 0; i < count && driver.error == CUDA_SUCCESS; ++i) {
    gpus[i].selector = i < std::ssize(selectors) ? selectors[i] : std::to_string(i);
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

}  // namespace

GpuDiscovery discover_gpus(const Environment& env) {
  GpuDiscovery found;
  try {
    ask_cuda(env, found);
  } catch (const LibraryError& error) {
    found.driver.problem = error.what();
  }
  try {
    ask_nvml(found);
  } catch (const LibraryError&) {
    // CUDA works without NVML, as in a container that lacks the "utility" capability.
    return found;
  }
  return found;
}

}  // namespace gpulaunch
