// A libcuda for machines without a GPU, and for faults that a healthy one cannot show. Device memory is host memory,
// and the kernels run on the processor.

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <sstream>
#include <vector>

#include "kernels/pattern.hpp"
#include "tests/standins/gpu_state.hpp"

#ifndef INIT_RESULT
#define INIT_RESULT own_number("STANDIN_INIT_ERROR", visible().empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS)
#endif

namespace {

using gpulaunch::kernels::Filling;
using gpulaunch::kernels::Pattern;
using gpulaunch::kernels::Product;
using gpulaunch::kernels::Tally;
using gpulaunch::kernels::Word;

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
  for (int device = 0; list >> device && device >= 0 && device < gpus; list.ignore()) {
    if (!is_denied(device)) devices.push_back(device);
  }
  return devices;
}

template <class Type>
Type argument(void** arguments, int index) {
  return *static_cast<Type*>(arguments[index]);
}

template <class Expectation, class Value>
void compare(void** arguments, Value value_at) {
  auto& tally = *argument<Tally*>(arguments, 3);
  for (Word i = 0; i < 4 * argument<Word>(arguments, 1); ++i, ++tally.checked) {
    if (argument<Word*>(arguments, 0)[i] == value_at(argument<Expectation>(arguments, 2), i)) continue;
    ++tally.wrong;
    tally.first_wrong = std::min(tally.first_wrong, i);
  }
}

Word product_at(Product product, Word index) { return std::bit_cast<Word>(static_cast<float>(product.at(index))); }

void fill_contribution(void** arguments) {
  const auto pattern = argument<Pattern>(arguments, 3);
  for (Word i = 0; i < 4 * argument<Word>(arguments, 2); ++i) {
    argument<Word*>(arguments, 0)[i] = pattern.contribution(i);
    argument<Word*>(arguments, 1)[i] = ~pattern.sum(i);
  }
}

void fill_memory(void** arguments) {
  for (Word i = 0; i < 4 * argument<Word>(arguments, 1); ++i)
    argument<Word*>(arguments, 0)[i] = argument<Filling>(arguments, 2).at(i);
}

void multiply(void** arguments) {
  const auto product = argument<Product>(arguments, 2);
  for (Word i = 0; i < product.size * product.size; ++i) argument<Word*>(arguments, 0)[i] = product_at(product, i);
}

using Kernel = void (*)(void**);

Kernel kernel_named(const std::string& name) {
  const std::map<std::string, Kernel> kernels{
      {"fill_contribution", fill_contribution},
      {"fill_memory", fill_memory},
      {"fill_factors", [](void** /*arguments*/) {}},
      {"multiply", multiply},
      {"check_sums", [](void** arguments) { compare<Pattern>(arguments, std::mem_fn(&Pattern::sum)); }},
      {"check_memory", [](void** arguments) { compare<Filling>(arguments, std::mem_fn(&Filling::at)); }},
      {"check_product", [](void** arguments) { compare<Product>(arguments, product_at); }}};
  return kernels.at(name);
}

int& current_device() {
  static int device = 0;
  return device;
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
  // Without persistence mode, the driver takes seconds to start each GPU (NVIDIA, "Driver Persistence").
  ::sleep(number("STANDIN_INIT_SECONDS", 0));
  if (number("STANDIN_INIT_CRASHES", 0) != 0) std::abort();
  if (fabric_is_up()) return CUDA_SUCCESS;
  return static_cast<CUresult>(INIT_RESULT);
}
CUresult cuDriverGetVersion(int* version) { return answer(version, own_number("STANDIN_CUDA_VERSION", 13000)); }
CUresult cuDeviceGetCount(int* count) { return answer(count, static_cast<int>(visible().size())); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return answer(device, visible().at(ordinal)); }
CUresult cuDeviceGetName(char* name, int /*size*/, CUdevice /*device*/) { return copy(name, "Stand-in GPU", 13); }
CUresult cuDeviceTotalMem(std::size_t* bytes, CUdevice /*device*/) { return answer(bytes, std::size_t{1} << 34U); }
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice device) {
  // An integrated GPU's memory is the host's own (cuda.h, cuMemGetInfo).
  if (which == CU_DEVICE_ATTRIBUTE_INTEGRATED) return answer(value, number("STANDIN_INTEGRATED", 0));
  // A workstation may have an old card for its display beside the one that computes (pytorch/pytorch issue 5373).
  const int architecture = device == number("STANDIN_OLD_GPU", -1) ? 61 : number("STANDIN_ARCHITECTURE", 90);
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
  current_device() = device;
  wake(device);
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
  return answer(function, reinterpret_cast<CUfunction>(kernel_named(name)));
}
CUresult cuLaunchKernel(CUfunction function, unsigned /*x*/, unsigned /*y*/, unsigned /*z*/, unsigned /*block_x*/,
                        unsigned /*block_y*/, unsigned /*block_z*/, unsigned /*shared*/, CUstream /*stream*/,
                        void** arguments, void** /*extra*/) {
  reinterpret_cast<Kernel>(function)(arguments);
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
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream /*stream*/) {
  return copy(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), bytes);
}
CUresult cuMemHostAlloc(void** memory, std::size_t bytes, unsigned /*flags*/) {
  return answer(memory, std::calloc(bytes, 1));
}
CUresult cuMemGetInfo(std::size_t* free, std::size_t* total) {
  return answer(free, *total = static_cast<std::size_t>(number("STANDIN_FREE_MEGABYTES", 1)) << 20U);
}
CUresult cuEventCreate(CUevent* /*event*/, unsigned /*flags*/) { return CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent /*event*/, CUstream /*stream*/) { return CUDA_SUCCESS; }
// Not the processor's time, which says who else was running.
#undef cuEventElapsedTime
extern "C" CUresult cuEventElapsedTime(float* milliseconds, CUevent /*start*/, CUevent /*end*/) {
  return answer(milliseconds, current_device() == number("STANDIN_SLOW_GPU", -1) ? 0.002F : 0.001F);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name, performance-no-int-to-ptr)
