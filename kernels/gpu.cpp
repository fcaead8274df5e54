#include "kernels/gpu.hpp"

#include "kernels/fatbin.hpp"
#include "launcher/base/text.hpp"

#define GPULAUNCH_CUDA(function, ...) check(GPULAUNCH_SYMBOL(cuda_, function)(__VA_ARGS__), #function)

namespace gpulaunch::kernels {
namespace {

constexpr unsigned threads_per_block = 256;
constexpr unsigned blocks_per_multiprocessor = 8;

}  // namespace

GpuContext::GpuContext(int ordinal) : cuda_("libcuda.so.1") {
  CUdevice device = 0;
  CUcontext context = nullptr;
  GPULAUNCH_CUDA(cuInit, 0);
  GPULAUNCH_CUDA(cuDeviceGet, &device, ordinal);
  GPULAUNCH_CUDA(cuDeviceGetAttribute, &multiprocessors_, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
  GPULAUNCH_CUDA(cuDevicePrimaryCtxRetain, &context, device);
  GPULAUNCH_CUDA(cuCtxSetCurrent, context);
  // The default kind of stream, which is ordered with the synchronous copies below.
  GPULAUNCH_CUDA(cuStreamCreate, &stream_, CU_STREAM_DEFAULT);
}

void GpuContext::load_kernels() { GPULAUNCH_CUDA(cuModuleLoadData, &module_, embedded::fatbin().data()); }

CUdeviceptr GpuContext::allocate(std::size_t bytes) const {
  CUdeviceptr memory = 0;
  GPULAUNCH_CUDA(cuMemAlloc, &memory, bytes);
  return memory;
}

void GpuContext::launch(const char* kernel, std::vector<void*> arguments) const {
  CUfunction function = nullptr;
  GPULAUNCH_CUDA(cuModuleGetFunction, &function, module_, kernel);
  GPULAUNCH_CUDA(cuLaunchKernel, function, multiprocessors_ * blocks_per_multiprocessor, 1, 1, threads_per_block, 1, 1,
                 0, stream_, arguments.data(), nullptr);
}

void GpuContext::upload(CUdeviceptr to, const void* from, std::size_t bytes) const {
  GPULAUNCH_CUDA(cuMemcpyHtoD, to, from, bytes);
}

void GpuContext::download(void* to, CUdeviceptr from, std::size_t bytes) const {
  GPULAUNCH_CUDA(cuMemcpyDtoH, to, from, bytes);
}

void GpuContext::wait() const { GPULAUNCH_CUDA(cuStreamSynchronize, stream_); }

bool GpuContext::is_idle() const {
  const auto state = GPULAUNCH_SYMBOL(cuda_, cuStreamQuery)(stream_);
  if (state != CUDA_ERROR_NOT_READY) check(state, "cuStreamQuery");
  return state == CUDA_SUCCESS;
}

void GpuContext::check(CUresult result, const char* call) const {
  if (result == CUDA_SUCCESS) return;
  const char* description = nullptr;
  GPULAUNCH_SYMBOL(cuda_, cuGetErrorString)(result, &description);
  throw CudaFailure(result, text("{} gave error {} ({})", call, static_cast<int>(result),
                                 description != nullptr ? description : "unknown"));
}

}  // namespace gpulaunch::kernels
