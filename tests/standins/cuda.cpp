// A libcuda for machines without a GPU, and for faults that a healthy one cannot show. Device memory is host memory,
// and the two kernels run on the processor.

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

#include "kernels/pattern.hpp"
#include "tests/standins/script.hpp"

#ifndef INIT_RESULT
#define INIT_RESULT own_number("STANDIN_INIT_ERROR", visible().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS)
#endif

namespace {

using gpulaunch::kernels::Pattern;
using gpulaunch::kernels::Tally;

// A file of the variable's name beside this copy of the library comes first, so that copies can differ.
int own_number(const char* name, int otherwise) {
  Dl_info own{};
  ::dladdr(reinterpret_cast<void*>(own_number), &own);
  int value = 0;
  return std::ifstream(std::filesystem::canonical(own.dli_fname).parent_path() / name) >> value
             ? value
             : number(name, otherwise);
}

[[maybe_unused]] std::vector<int> visible() {
  const int gpus = number("STANDIN_GPUS", 1);
  std::istringstream list(std::getenv("CUDA_VISIBLE_DEVICES") != nullptr ? setting("CUDA_VISIBLE_DEVICES")
                                                                         : "0,1,2,3,4,5,6,7");
  std::vector<int> devices;
  for (int device = 0; list >> device && device >= 0 && device < gpus; list.ignore()) devices.push_back(device);
  return devices;
}

template <class Type>
Type argument(void** arguments, int index) {
  return *static_cast<Type*>(arguments[index]);
}

void fill_contribution(void** arguments) {
  const auto pattern = argument<Pattern>(arguments, 3);
  for (std::uint32_t i = 0; i < 4 * argument<std::uint32_t>(arguments, 2); ++i) {
    argument<std::uint32_t*>(arguments, 0)[i] = pattern.contribution(i);
    argument<std::uint32_t*>(arguments, 1)[i] = ~pattern.sum(i);
  }
}

void check_sums(void** arguments) {
  auto& tally = *argument<Tally*>(arguments, 3);
  for (std::uint32_t i = 0; i < 4 * argument<std::uint32_t>(arguments, 1); ++i, ++tally.checked) {
    if (argument<std::uint32_t*>(arguments, 0)[i] == argument<Pattern>(arguments, 2).sum(i)) continue;
    ++tally.wrong;
    tally.first_wrong = std::min(tally.first_wrong, i);
  }
}

template <class Type>
CUresult answer(Type* out, Type value) {
  *out = value;
  return CUDA_SUCCESS;
}

CUresult copy(void* to, const void* from, std::size_t bytes) {
  std::memcpy(to, from, bytes);
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, performance-no-int-to-ptr)
CUresult cuInit(unsigned /*flags*/) {
  if (number("STANDIN_INIT_HANGS", 0) != 0) hang();
  if (number("STANDIN_INIT_CRASHES", 0) != 0) std::abort();
  if (fabric_is_up()) return CUDA_SUCCESS;
  return static_cast<CUresult>(INIT_RESULT);
}
CUresult cuDriverGetVersion(int* version) { return answer(version, own_number("STANDIN_CUDA_VERSION", 13000)); }
CUresult cuDeviceGetCount(int* count) { return answer(count, static_cast<int>(visible().size())); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return answer(device, visible().at(ordinal)); }
CUresult cuDeviceGetName(char* name, int /*size*/, CUdevice /*device*/) { return copy(name, "Stand-in GPU", 13); }
CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice /*device*/) { return answer(bytes, std::size_t{1} << 34U); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice /*device*/) {
  const int architecture = number("STANDIN_ARCHITECTURE", 90);
  return answer(value, which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? architecture / 10 : architecture % 10);
}
CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  *uuid = {};
  return answer(&uuid->bytes[15], static_cast<char>(device));
}
CUresult cuDeviceGetPCIBusId(char* id, int size, CUdevice device) {
  std::snprintf(id, size, "0000:A%d:00.0", device);
  return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* /*context*/, CUdevice device) {
  return static_cast<CUresult>(device == number("STANDIN_BAD_GPU", -1) ? number("STANDIN_CONTEXT_ERROR", 0) : 0);
}
CUresult cuCtxSetCurrent(CUcontext /*context*/) { return CUDA_SUCCESS; }
CUresult cuStreamCreate(CUstream* /*stream*/, unsigned /*flags*/) { return CUDA_SUCCESS; }
CUresult cuStreamSynchronize(CUstream /*stream*/) { return CUDA_SUCCESS; }
CUresult cuStreamQuery(CUstream /*stream*/) { return CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult /*error*/, const char** words) {
  return answer<const char*>(words, "as the test asked");
}
CUresult cuModuleLoadData(CUmodule* /*module*/, const void* /*image*/) {
  return static_cast<CUresult>(number("STANDIN_MODULE_ERROR", 0));
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule /*module*/, const char* name) {
  return answer(function,
                reinterpret_cast<CUfunction>(std::strcmp(name, "check_sums") == 0 ? check_sums : fill_contribution));
}
CUresult cuLaunchKernel(CUfunction function, unsigned /*x*/, unsigned /*y*/, unsigned /*z*/, unsigned /*block_x*/,
                        unsigned /*block_y*/, unsigned /*block_z*/, unsigned /*shared*/, CUstream /*stream*/,
                        void** arguments, void** /*extra*/) {
  reinterpret_cast<void (*)(void**)>(function)(arguments);
  return CUDA_SUCCESS;
}
CUresult cuMemAlloc(CUdeviceptr* memory, std::size_t bytes) {
  return answer(memory, reinterpret_cast<CUdeviceptr>(std::calloc(bytes, 1)));
}
CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, std::size_t bytes) {
  return copy(reinterpret_cast<void*>(to), from, bytes);
}
CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, std::size_t bytes) {
  return copy(to, reinterpret_cast<void*>(from), bytes);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name, performance-no-int-to-ptr)
