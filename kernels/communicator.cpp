#include "kernels/communicator.hpp"

#include <thread>

#include "launcher/base/text.hpp"

#define GPULAUNCH_NCCL(function, ...) succeed(GPULAUNCH_SYMBOL(library_, function)(__VA_ARGS__), #function)

namespace gpulaunch::kernels {
namespace {

std::size_t words_of(Buffer buffer) { return buffer.bytes / sizeof(Word); }

}  // namespace

int Communicator::version() const {
  int code = 0;
  GPULAUNCH_NCCL(ncclGetVersion, &code);
  return code;
}

std::string Communicator::make_id() const {
  ncclUniqueId id{};
  GPULAUNCH_NCCL(ncclGetUniqueId, &id);
  std::string digits;
  for (const char byte : id.internal) digits += text("{:02x}", static_cast<unsigned>(static_cast<unsigned char>(byte)));
  return digits;
}

void Communicator::join(const GpuContext& gpu, const std::string& id, int rank, int ranks) {
  ncclUniqueId unique{};
  for (std::size_t i = 0; i < sizeof unique.internal; ++i)
    unique.internal[i] = static_cast<char>(parse_integer(id.substr(2 * i, 2), 16).value_or(0));
  gpu_ = &gpu;
  rank_ = rank;
  ranks_ = ranks;
  ++progress_;
  GPULAUNCH_NCCL(ncclCommInitRank, &communicator_, ranks, unique, rank);
}

double Communicator::run(const std::function<void()>& enqueue, Instant deadline) {
  gpu_->wait();
  ++progress_;
  const auto started = Clock::now();
  enqueue();
  ++progress_;
  // A network error never ends the kernel. It shows only here, so the stream cannot simply be waited for.
  while (!gpu_->is_idle()) {
    ncclResult_t state = ncclSuccess;
    GPULAUNCH_NCCL(ncclCommGetAsyncError, communicator_, &state);
    succeed(state, "the collective");
    if (Clock::now() >= deadline) throw NcclFailure(ncclRemoteError, "the collective did not finish");
    std::this_thread::yield();
  }
  return to_seconds(Clock::now() - started);
}

double Communicator::all_reduce(Buffer input, Buffer output, Instant deadline) {
  return run(
      [&] {
        GPULAUNCH_NCCL(ncclAllReduce, input.pointer(), output.pointer(), words_of(input), ncclUint32, ncclSum,
                       communicator_, gpu_->stream());
      },
      deadline);
}

double Communicator::all_gather(Buffer own, Buffer output) {
  return run([&] {
    GPULAUNCH_NCCL(ncclAllGather, own.pointer(), output.pointer(), words_of(own), ncclUint32, communicator_,
                   gpu_->stream());
  });
}

void Communicator::send_and_receive(Buffer input, int to, Buffer output, int from) const {
  GPULAUNCH_NCCL(ncclSend, input.pointer(), words_of(input), ncclUint32, to, communicator_, gpu_->stream());
  GPULAUNCH_NCCL(ncclRecv, output.pointer(), words_of(output), ncclUint32, from, communicator_, gpu_->stream());
}

double Communicator::all_to_all(Buffer input, Buffer output) {
  const auto share = input.bytes / ranks_;
  return run([&] {
    GPULAUNCH_NCCL(ncclGroupStart);
    for (int peer = 0; peer < ranks_; ++peer)
      send_and_receive(input.slice(peer, share), peer, output.slice(peer, share), peer);
    GPULAUNCH_NCCL(ncclGroupEnd);
  });
}

double Communicator::shift(Buffer input, Buffer output, int distance) {
  return run([&] {
    GPULAUNCH_NCCL(ncclGroupStart);
    send_and_receive(input, (rank_ + distance) % ranks_, output, (rank_ + ranks_ - distance) % ranks_);
    GPULAUNCH_NCCL(ncclGroupEnd);
  });
}

void Communicator::succeed(ncclResult_t result, const char* call) const {
  if (result == ncclSuccess) return;
  throw NcclFailure(result, text("{} gave error {} ({})", call, static_cast<int>(result),
                                 GPULAUNCH_SYMBOL(library_, ncclGetErrorString)(result)));
}

}  // namespace gpulaunch::kernels
