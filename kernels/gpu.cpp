#include "kernels/gpu.hpp"

#include "kernels/fatbin.hpp"
#include "kernels/portable_ptx.hpp"
#include "launcher/base/text.hpp"

#define GPULAUNCH_CUDA(function, ...) succeed(GPULAUNCH_SYMBOL(cuda_, function)(__VA_ARGS__), #function)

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
  GPULAUNCH_CUDA(cuDeviceGetAttribute, &compute_major_, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device);
  GPULAUNCH_CUDA(cuDeviceGetAttribute, &integrated_, CU_DEVICE_ATTRIBUTE_INTEGRATED, device);
  GPULAUNCH_CUDA(cuDevicePrimaryCtxRetain, &context, device);
  GPULAUNCH_CUDA(cuCtxSetCurrent, context);
  // The default kind of stream, which is ordered with the synchronous copies below.
  GPULAUNCH_CUDA(cuStreamCreate, &stream_, CU_STREAM_DEFAULT);
  const Tally empty;
  tally_ = allocate(sizeof empty);
  upload(tally_, &empty);
}

void GpuContext::load_kernels() {
  const auto result = GPULAUNCH_SYMBOL(cuda_, cuModuleLoadData)(&module_, embedded::fatbin().data());
  // The driver compiles this one itself, which is slower.
  if (const std::string portable(embedded::portable_ptx()); result != CUDA_SUCCESS && !portable.empty()) {
    GPULAUNCH_CUDA(cuModuleLoadData, &module_, portable.c_str());
  } else {
    succeed(result, "cuModuleLoadData");
  }
  GPULAUNCH_CUDA(cuEventCreate, &started_, CU_EVENT_DEFAULT);
  GPULAUNCH_CUDA(cuEventCreate, &ended_, CU_EVENT_DEFAULT);
}

std::size_t GpuContext::free_bytes() const {
  std::size_t free = 0;
  std::size_t total = 0;
  GPULAUNCH_CUDA(cuMemGetInfo, &free, &total);
  return free;
}

Buffer GpuContext::allocate(std::size_t bytes) const {
  Buffer buffer{0, bytes};
  GPULAUNCH_CUDA(cuMemAlloc, &buffer.start, bytes);
  return buffer;
}

void* GpuContext::allocate_pinned(std::size_t bytes) const {
  void* memory = nullptr;
  GPULAUNCH_CUDA(cuMemHostAlloc, &memory, bytes, 0);
  return memory;
}

void GpuContext::launch(const char* kernel, std::vector<void*> arguments) const {
  CUfunction function = nullptr;
  GPULAUNCH_CUDA(cuModuleGetFunction, &function, module_, kernel);
  GPULAUNCH_CUDA(cuLaunchKernel, function, multiprocessors_ * blocks_per_multiprocessor, 1, 1, threads_per_block, 1, 1,
                 0, stream_, arguments.data(), nullptr);
}

void GpuContext::fill(Buffer buffer, Filling filling) const {
  auto quads = buffer.quads();
  launch("fill_memory", {&buffer.start, &quads, &filling});
}

std::string GpuContext::take_verdict() {
  Tally tally;
  const Tally empty;
  download(&tally, tally_);
  upload(tally_, &empty);
  const auto asked = std::exchange(asked_to_check_, 0);
  if (tally.wrong > 0)
    return text("{} of {} elements wrong; element {} is the first", tally.wrong, asked, tally.first_wrong);
  // The GPU's count wraps.
  return tally.checked == static_cast<Word>(asked) ? ""
                                                   : text("the GPU checked {} of {} elements", tally.checked, asked);
}

void GpuContext::upload(Buffer to, const void* from) const { GPULAUNCH_CUDA(cuMemcpyHtoD, to.start, from, to.bytes); }

void GpuContext::download(void* to, Buffer from) const { GPULAUNCH_CUDA(cuMemcpyDtoH, to, from.start, from.bytes); }

void GpuContext::copy(Buffer to, Buffer from) const {
  GPULAUNCH_CUDA(cuMemcpyDtoDAsync, to.start, from.start, to.bytes, stream_);
}

void GpuContext::wait() const { GPULAUNCH_CUDA(cuStreamSynchronize, stream_); }

bool GpuContext::is_idle() const {
  const auto state = GPULAUNCH_SYMBOL(cuda_, cuStreamQuery)(stream_);
  if (state != CUDA_ERROR_NOT_READY) succeed(state, "cuStreamQuery");
  return state == CUDA_SUCCESS;
}

double GpuContext::seconds_of(const std::function<void()>& enqueue) const {
  float milliseconds = 0;
  GPULAUNCH_CUDA(cuEventRecord, started_, stream_);
  enqueue();
  GPULAUNCH_CUDA(cuEventRecord, ended_, stream_);
  wait();
  // By name, as CUDA 12.8's headers map it to a version that older drivers lack.
  const auto elapsed = reinterpret_cast<CUresult (*)(float*, CUevent, CUevent)>(cuda_.symbol("cuEventElapsedTime"));
  succeed(elapsed(&milliseconds, started_, ended_), "cuEventElapsedTime");
  return std::max(milliseconds / 1e3, 1e-9);
}

void GpuContext::succeed(CUresult result, const char* call) const {
  if (result == CUDA_SUCCESS) return;
  const char* description = nullptr;
  GPULAUNCH_SYMBOL(cuda_, cuGetErrorString)(result, &description);
  throw CudaFailure(result, text("{} gave error {} ({})", call, static_cast<int>(result),
                                 description != nullptr ? description : "unknown"));
}

}  // namespace gpulaunch::kernels
