// The NVML beside the stand-in libcuda. It numbers the GPUs the other way round, as a real one may.

#include <nvml.h>

#include <array>
#include <fstream>
#include <string_view>

#include "tests/standins/script.hpp"

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
struct nvmlDevice_st {
  int position;
};

nvmlReturn_t nvmlInit_v2() { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) {
  *count = number("STANDIN_GPUS", 1);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t* device) {
  static std::array<nvmlDevice_st, 8> devices{{{0}, {1}, {2}, {3}, {4}, {5}, {6}, {7}}};
  const std::string_view name = uuid;
  if (name.starts_with("MIG-") != (number("STANDIN_MIG", 0) != 0)) return NVML_ERROR_NOT_FOUND;
  *device = &devices.at(name.back() - '0');
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetIndex(nvmlDevice_t device, unsigned* index) {
  *index = number("STANDIN_GPUS", 1) - 1 - device->position;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned /*index*/, nvmlDevice_t* /*device*/) { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t /*device*/, nvmlGpuFabricInfoV_t* info) {
  static int asked = 0;
  if (++asked == number("STANDIN_FABRIC_UP_AT_QUERY", 0)) std::ofstream(fabric_mark()).flush();
  info->state = fabric_is_up() ? NVML_GPU_FABRIC_STATE_COMPLETED : number("STANDIN_FABRIC_STATE", 0);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t /*device*/, unsigned* /*mode*/, unsigned* /*pending*/) {
  return NVML_ERROR_NOT_SUPPORTED;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
