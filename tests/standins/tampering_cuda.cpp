// A libcuda in front of another, which the test links to as libreal_cuda.so. On the chosen node, it flips one bit of
// what the kernel STANDIN_TAMPER_AFTER wrote, in the GPU's memory. STANDIN_OLD_DRIVER refuses all code but PTX.

#include <cuda.h>
#include <dlfcn.h>

#include <cstring>

#include "launcher/base/shared_library.hpp"
#include "tests/standins/script.hpp"

namespace {

struct Next {
  static void* symbol(const char* name) { return ::dlsym(RTLD_NEXT, name); }
};

bool& is_tampering() {
  static bool with_the_next_launch = false;
  return with_the_next_launch;
}

}  // namespace

#define REAL(function) GPULAUNCH_SYMBOL(Next(), function)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const bool is_ptx = std::memcmp(image, "//", 2) == 0;
  return number("STANDIN_OLD_DRIVER", 0) != 0 && !is_ptx ? CUDA_ERROR_INVALID_IMAGE
                                                         : REAL(cuModuleLoadData)(module, image);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  is_tampering() = name == setting("STANDIN_TAMPER_AFTER") && is_chosen();
  return REAL(cuModuleGetFunction)(function, module, name);
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared, CUstream stream, void** arguments, void** extra) {
  const auto result =
      REAL(cuLaunchKernel)(function, x, y, z, block_x, block_y, block_z, shared, stream, arguments, extra);
  if (!is_tampering()) return result;
  std::uint32_t value = 0;
  const auto address = *static_cast<CUdeviceptr*>(arguments[0]) + number("STANDIN_CORRUPT_ELEMENT", 0) * sizeof value;
  REAL(cuMemcpyDtoH)(&value, address, sizeof value);
  value ^= 1U;
  return REAL(cuMemcpyHtoD)(address, &value, sizeof value);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
