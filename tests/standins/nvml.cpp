// The NVML beside the stand-in libcuda. It numbers the GPUs the other way round, as a real one may.

#include <nvml.h>

#include <array>
#include <fstream>
#include <string_view>

#include "tests/standins/script.hpp"

struct nvmlDevice_st {
  int position;
};

namespace {

// STANDIN_BAD_GPU reads the variable, and the others are healthy.
unsigned reading(nvmlDevice_t device, const char* name, int healthy) {
  return device->position == number("STANDIN_BAD_GPU", -1) ? number(name, healthy) : healthy;
}

// STANDIN_NVML_ERROR is every query's answer there.
template <class Type, class Value>
nvmlReturn_t answer(nvmlDevice_t device, Type* out, Value value) {
  *out = static_cast<Type>(value);
  return static_cast<nvmlReturn_t>(reading(device, "STANDIN_NVML_ERROR", NVML_SUCCESS));
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

nvmlReturn_t nvmlInit_v2() { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* count) {
  *count = number("STANDIN_GPUS", 1) + number("STANDIN_UNLISTED_GPUS", 0);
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

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t* /*device*/) {
  return static_cast<int>(index) < number("STANDIN_GPUS", 1) ? NVML_SUCCESS : NVML_ERROR_GPU_IS_LOST;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t /*device*/, nvmlGpuFabricInfoV_t* info) {
  static int asked = 0;
  if (++asked == number("STANDIN_FABRIC_UP_AT_QUERY", 0)) std::ofstream(fabric_mark()).flush();
  info->state = fabric_is_up() ? NVML_GPU_FABRIC_STATE_COMPLETED : number("STANDIN_FABRIC_STATE", 0);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t /*device*/, unsigned* /*mode*/, unsigned* /*pending*/) {
  return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t instance, nvmlDevice_t* device) {
  return answer(instance, device, instance);
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int /*count*/, nvmlFieldValue_t* field) {
  field->nvmlReturn = field->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
  return answer(device, &field->value.uiVal, reading(device, "STANDIN_RECOVERY_ACTION", 0));
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned* corrected, unsigned* uncorrected,
                                       unsigned* pending, unsigned* failed) {
  *corrected = *uncorrected = 2;
  *pending = reading(device, "STANDIN_REMAP_PENDING", 0);
  return answer(device, failed, reading(device, "STANDIN_REMAP_FAILED", 0));
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t type, nvmlEccCounterType_t since,
                                         unsigned long long* count) {
  const bool matters = type == NVML_MEMORY_ERROR_TYPE_UNCORRECTED && since == NVML_VOLATILE_ECC;
  return answer(device, count, matters ? reading(device, "STANDIN_ECC_ERRORS", 0) : 100);
}

extern "C" nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device, unsigned long long* reasons) {
  return answer(device, reasons, reading(device, "STANDIN_CLOCK_REASONS", nvmlClocksEventReasonGpuIdle));
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t device, unsigned* width) {
  return answer(device, width, reading(device, "STANDIN_PCIE_WIDTH", 16));
}

nvmlReturn_t nvmlDeviceGetMaxPcieLinkWidth(nvmlDevice_t device, unsigned* width) { return answer(device, width, 16); }

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t* state) {
  return answer(device, state, link < reading(device, "STANDIN_NVLINKS", 12));
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses_v3(nvmlDevice_t device, unsigned* count,
                                                     nvmlProcessInfo_t* processes) {
  *processes = {reading(device, "STANDIN_HOLDER", 0),
                std::uint64_t{reading(device, "STANDIN_HELD_MEGABYTES", 0)} << 20U};
  return answer(device, count, processes->pid != 0);
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses_v3(nvmlDevice_t device, unsigned* count,
                                                      nvmlProcessInfo_t* /*processes*/) {
  *count = reading(device, "STANDIN_DISPLAYS", 0);
  return *count > 0 ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t* memory) {
  return answer(device, &memory->used, std::uint64_t{reading(device, "STANDIN_HELD_MEGABYTES", 0)} << 20U);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
