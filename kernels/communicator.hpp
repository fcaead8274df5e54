// The job's NCCL, on one GPU's stream. For probes alone.
#pragma once

#include <nccl.h>

#include <atomic>

#include "kernels/gpu.hpp"
#include "launcher/base/time.hpp"

namespace gpulaunch::kernels {

class NcclFailure : public std::runtime_error {
 public:
  NcclFailure(ncclResult_t result, const std::string& message) : std::runtime_error(message), result_(result) {}
  [[nodiscard]] bool is_remote() const { return result_ == ncclRemoteError; }
  [[nodiscard]] bool is_cudas() const { return result_ == ncclUnhandledCudaError; }

 private:
  ncclResult_t result_;
};

// Every operation waits for its end, and returns its seconds. They throw NcclFailure or LibraryError.
class Communicator {
 public:
  // `progress` grows as each operation starts and once it is under way, by the same steps on every rank.
  Communicator(const std::string& library, std::atomic<int>& progress) : library_(library), progress_(progress) {}

  [[nodiscard]] int version() const;
  // In hexadecimal.
  [[nodiscard]] std::string make_id() const;
  void join(const GpuContext& gpu, const std::string& id, int rank, int ranks);

  double all_reduce(Buffer input, Buffer output, Instant deadline = never);
  double all_gather(Buffer own, Buffer output);
  double all_to_all(Buffer input, Buffer output);
  // To the rank that far ahead, and from the one that far behind.
  double shift(Buffer input, Buffer output, int distance);

 private:
  void succeed(ncclResult_t result, const char* call) const;
  void send_and_receive(Buffer input, int to, Buffer output, int from) const;
  double run(const std::function<void()>& enqueue, Instant deadline = never);

  SharedLibrary library_;
  std::atomic<int>& progress_;
  const GpuContext* gpu_ = nullptr;
  ncclComm_t communicator_ = nullptr;
  int rank_ = 0;
  int ranks_ = 1;
};

}  // namespace gpulaunch::kernels
