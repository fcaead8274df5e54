// The NVML beside the stand-in libcuda. It numbers the GPUs the other way round, as a real one may.

#include <nvml.h>

#include <array>
#include <fstream>
#include <string_view>

#include "tests/standins/gpu_state.hpp"

struct nvmlDevice_st {
  int position;
};

struct nvmlEventSet_st {
  nvmlDevice_t bad_gpu = nullptr;
  std::ifstream xids;
};

namespace {

std::string file_named(const char* name) { return setting("STANDIN_DIRECTORY") + "/" + name; }

// STANDIN_BAD_GPU reads the variable, or a file of its name that comes later. The others are healthy.
unsigned reading(nvmlDevice_t device, const char* name, int healthy) {
  if (device->position != number("STANDIN_BAD_GPU", -1)) return healthy;
  unsigned later = 0;
  return std::ifstream(file_named(name)) >> later ? later : number(name, healthy);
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

// It also counts the GPUs that the caller may not open (nvml.h).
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
  if (is_denied(static_cast<int>(index))) return NVML_ERROR_NO_PERMISSION;
  return static_cast<int>(index) < number("STANDIN_GPUS", 1) ? NVML_SUCCESS : NVML_ERROR_GPU_IS_LOST;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t /*device*/, nvmlGpuFabricInfoV_t* info) {
  static int asked = 0;
  if (++asked == number("STANDIN_FABRIC_UP_AT_QUERY", 0)) std::ofstream(fabric_mark()).flush();
  // The hosts of one NVLink rack share a cluster UUID and a clique. Elsewhere the UUID is zero (NCCL, src/mnnvl.cc).
  const int rack = number("STANDIN_RACK", 0);
  info->clusterUuid[NVML_GPU_FABRIC_UUID_LEN - 1] = rack;
  info->cliqueId = number("STANDIN_CLIQUE", 0);
  info->state = fabric_is_up() || rack != 0 ? NVML_GPU_FABRIC_STATE_COMPLETED : number("STANDIN_FABRIC_STATE", 0);
  // In each of its first four fields, 1 is true and 2 is false (nvml.h), so a healthy mask is not zero.
  info->healthMask = number("STANDIN_FABRIC_HEALTH", rack != 0 ? 0xaa : 0);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPersistenceMode(nvmlDevice_t device, nvmlEnableState_t* mode) {
  return answer(device, mode, number("STANDIN_PERSISTENCE", 1));
}

// Only where the GPU's memory is a NUMA node. Pages then stay in use after their process has ended (nvml.h).
nvmlReturn_t nvmlDeviceGetNumaNodeId(nvmlDevice_t device, unsigned* node) {
  return number("STANDIN_MEMORY_IS_NUMA", 0) != 0 ? answer(device, node, 2) : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetMigMode(nvmlDevice_t /*device*/, unsigned* /*mode*/, unsigned* /*pending*/) {
  return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t instance, nvmlDevice_t* device) {
  return answer(instance, device, instance);
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int /*count*/, nvmlFieldValue_t* field) {
  if (field->fieldId == NVML_FI_DEV_NVLINK_ERROR_DL_RECOVERY) {
    field->nvmlReturn = NVML_SUCCESS;
    field->valueType = NVML_VALUE_TYPE_UNSIGNED_LONG_LONG;
    return answer(device, &field->value.ullVal, reading(device, "STANDIN_NVLINK_RECOVERIES", 0));
  }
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
  // The hardware slowdown can also show for a moment, while the clock or the power state changes (nvml.h).
  static unsigned asked = 0;
  if (const auto period = reading(device, "STANDIN_CLOCK_CHANGES_EVERY", 0); period != 0 && asked++ % period == 0)
    return answer(device, reasons, nvmlClocksThrottleReasonHwSlowdown);
  if (is_asleep(device->position))
    return answer(device, reasons, nvmlClocksEventReasonGpuIdle | reading(device, "STANDIN_IDLE_CLOCK_REASONS", 0));
  return answer(device, reasons, reading(device, "STANDIN_CLOCK_REASONS", 0));
}

nvmlReturn_t nvmlDeviceGetCurrPcieLinkWidth(nvmlDevice_t device, unsigned* width) {
  // The link may narrow while the GPU is not in use (nvidia-smi --help-query-gpu).
  return answer(device, width, is_asleep(device->position) ? 2 : reading(device, "STANDIN_PCIE_WIDTH", 16));
}

nvmlReturn_t nvmlDeviceGetMaxPcieLinkWidth(nvmlDevice_t device, unsigned* width) { return answer(device, width, 16); }

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, nvmlEnableState_t* state) {
  return answer(device, state, link < reading(device, "STANDIN_NVLINKS", 12));
}

// A PCIe card's links lead over a bridge to another card. With no bridge, it still has them, all down
// (NVIDIA/NVSentinel pull request 1481).
nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned /*link*/,
                                                 nvmlIntNvLinkDeviceType_t* type) {
  return answer(device, type,
                number("STANDIN_PCIE_CARDS", 0) != 0 ? NVML_NVLINK_DEVICE_TYPE_GPU : NVML_NVLINK_DEVICE_TYPE_SWITCH);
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

nvmlReturn_t nvmlEventSetCreate(nvmlEventSet_t* set) {
  static nvmlEventSet_st only;
  *set = &only;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceRegisterEvents(nvmlDevice_t device, unsigned long long types, nvmlEventSet_t set) {
  if (types == nvmlEventTypeXidCriticalError && device->position == number("STANDIN_BAD_GPU", -1)) {
    set->bad_gpu = device;
    std::ofstream(file_named("xids")).flush();
    set->xids.open(file_named("xids"));
  }
  return NVML_SUCCESS;
}

// Each number that is added to the file is an Xid. Events from before the registration are not seen (nvml.h).
nvmlReturn_t nvmlEventSetWait_v2(nvmlEventSet_t set, nvmlEventData_t* event, unsigned milliseconds) {
  *event = {set->bad_gpu, nvmlEventTypeXidCriticalError};
  set->xids.clear();
  if (set->xids >> event->eventData) return NVML_SUCCESS;
  ::usleep(1000 * milliseconds);
  return NVML_ERROR_TIMEOUT;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
