// One GPU, through the driver API. For probes alone. Nothing is freed: the probe's exit does that faster and more
// surely.
#pragma once

#include <cuda.h>

#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/pattern.hpp"
#include "launcher/base/shared_library.hpp"

namespace gpulaunch::kernels {

class CudaFailure : public std::runtime_error {
 public:
  CudaFailure(CUresult code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] CUresult code() const { return code_; }
  [[nodiscard]] bool is_busy() const {
    return code_ == CUDA_ERROR_OUT_OF_MEMORY || code_ == CUDA_ERROR_DEVICE_UNAVAILABLE;
  }

 private:
  CUresult code_;
};

struct Buffer {
  CUdeviceptr start = 0;
  std::size_t bytes = 0;  // a multiple of 16, and under 16 GiB

  [[nodiscard]] Word quads() const { return static_cast<Word>(bytes / (4 * sizeof(Word))); }
  [[nodiscard]] Buffer slice(std::size_t place, std::size_t size) const { return {start + place * size, size}; }
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver API has integers for the pointers that other libraries take
  [[nodiscard]] void* pointer() const { return reinterpret_cast<void*>(start); }
};

// Every member function throws CudaFailure or LibraryError.
class GpuContext {
 public:
  // Makes the device's primary context current, which is where NCCL and cuBLAS look for it.
  explicit GpuContext(int ordinal);

  void load_kernels();
  [[nodiscard]] int compute_major() const { return compute_major_; }
  // Its memory is the host's own.
  [[nodiscard]] bool is_integrated() const { return integrated_ != 0; }
  [[nodiscard]] std::size_t free_bytes() const;
  [[nodiscard]] Buffer allocate(std::size_t bytes) const;
  [[nodiscard]] void* allocate_pinned(std::size_t bytes) const;

  // Over enough threads to fill the device. `arguments` point at the kernel's parameters.
  void launch(const char* kernel, std::vector<void*> arguments) const;
  void fill(Buffer buffer, Filling filling) const;
  // Starts a checking kernel, which adds to the tally.
  template <class Expectation>
  void check(const char* kernel, Buffer buffer, Expectation expectation) {
    auto quads = buffer.quads();
    launch(kernel, {&buffer.start, &quads, &expectation, &tally_.start});
    asked_to_check_ += 4 * quads;
  }
  // Since the last call: empty when all was right, or else "1 of 64 words wrong, the first at 17".
  std::string take_verdict();

  void upload(Buffer to, const void* from) const;
  void download(void* to, Buffer from) const;
  void copy(Buffer to, Buffer from) const;
  void wait() const;
  [[nodiscard]] bool is_idle() const;
  // By the GPU's own clock, so that launching and waiting do not count.
  double seconds_of(const std::function<void()>& enqueue) const;
  [[nodiscard]] CUstream stream() const { return stream_; }

 private:
  void succeed(CUresult result, const char* call) const;

  SharedLibrary cuda_;
  CUstream stream_ = nullptr;
  CUmodule module_ = nullptr;
  CUevent started_ = nullptr;
  CUevent ended_ = nullptr;
  int multiprocessors_ = 1;
  int compute_major_ = 0;
  int integrated_ = 0;
  Buffer tally_;
  std::uint64_t asked_to_check_ = 0;
};

}  // namespace gpulaunch::kernels
