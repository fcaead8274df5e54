// One GPU, through the driver API. For probes alone. Nothing is freed: the probe's exit does that faster and more
// surely.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>
#include <vector>

#include "launcher/base/shared_library.hpp"

namespace gpulaunch::kernels {

class CudaFailure : public std::runtime_error {
 public:
  CudaFailure(CUresult code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] CUresult code() const { return code_; }

 private:
  CUresult code_;
};

// Every member function throws CudaFailure or LibraryError.
class GpuContext {
 public:
  // Makes the device's primary context current, which is where NCCL looks for it.
  explicit GpuContext(int ordinal);

  void load_kernels();
  [[nodiscard]] CUdeviceptr allocate(std::size_t bytes) const;
  // Over enough threads to fill the device. `arguments` point at the kernel's parameters.
  void launch(const char* kernel, std::vector<void*> arguments) const;
  void upload(CUdeviceptr to, const void* from, std::size_t bytes) const;
  void download(void* to, CUdeviceptr from, std::size_t bytes) const;
  void wait() const;
  [[nodiscard]] bool is_idle() const;
  [[nodiscard]] CUstream stream() const { return stream_; }

 private:
  void check(CUresult result, const char* call) const;

  SharedLibrary cuda_;
  CUstream stream_ = nullptr;
  CUmodule module_ = nullptr;
  int multiprocessors_ = 1;
};

}  // namespace gpulaunch::kernels
