#include "kernels/rank_probe.hpp"

#include <nccl.h>

#include <thread>

#include "kernels/gpu.hpp"
#include "kernels/pattern.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/text.hpp"
#include "launcher/base/time.hpp"

#define GPULAUNCH_NCCL(function, ...) check(GPULAUNCH_SYMBOL(library_, function)(__VA_ARGS__), #function)

namespace gpulaunch::kernels {
namespace {

// NCCL makes its connections in the first collective, and uses another protocol for small ones.
constexpr std::size_t first_pass_bytes = 64U << 10U;
constexpr std::array busy_errors{CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_DEVICE_UNAVAILABLE};

class NcclFailure : public std::runtime_error {
 public:
  NcclFailure(ncclResult_t result, const std::string& message)
      : std::runtime_error(message), remote_(result == ncclRemoteError) {}
  [[nodiscard]] bool is_remote() const { return remote_; }

 private:
  bool remote_;
};

class Nccl {
 public:
  explicit Nccl(const std::string& path) : library_(path) {}

  [[nodiscard]] int version() const {
    int code = 0;
    GPULAUNCH_NCCL(ncclGetVersion, &code);
    return code;
  }

  // In hexadecimal.
  [[nodiscard]] std::string make_id() const {
    ncclUniqueId id{};
    GPULAUNCH_NCCL(ncclGetUniqueId, &id);
    std::string digits;
    for (const char byte : id.internal)
      digits += text("{:02x}", static_cast<unsigned>(static_cast<unsigned char>(byte)));
    return digits;
  }

  void join(const std::string& digits, int rank, int ranks) {
    ncclUniqueId id{};
    for (std::size_t i = 0; i < sizeof id.internal; ++i)
      id.internal[i] = static_cast<char>(parse_integer(digits.substr(2 * i, 2), 16).value_or(0));
    GPULAUNCH_NCCL(ncclCommInitRank, &communicator_, ranks, id, rank);
  }

  void all_reduce(const GpuContext& gpu, CUdeviceptr input, CUdeviceptr output, std::size_t elements) const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver API has integers for the pointers that NCCL takes
    GPULAUNCH_NCCL(ncclAllReduce, reinterpret_cast<void*>(input), reinterpret_cast<void*>(output), elements, ncclUint32,
                   ncclSum, communicator_, gpu.stream());
    // A network error never ends the kernel. It shows only here, so the stream cannot simply be waited for.
    while (!gpu.is_idle()) {
      ncclResult_t state = ncclSuccess;
      GPULAUNCH_NCCL(ncclCommGetAsyncError, communicator_, &state);
      check(state, "the all-reduce");
      std::this_thread::yield();
    }
  }

 private:
  void check(ncclResult_t result, const char* call) const {
    if (result == ncclSuccess) return;
    throw NcclFailure(result, text("{} gave error {} ({})", call, static_cast<int>(result),
                                   GPULAUNCH_SYMBOL(library_, ncclGetErrorString)(result)));
  }

  SharedLibrary library_;
  ncclComm_t communicator_ = nullptr;
};

class AllReduceCheck {
 public:
  AllReduceCheck(const RankTask& task, RankResult& result)
      : task_(task),
        result_(result),
        nccl_(task.nccl),
        gpu_(task.device),
        input_(gpu_.allocate(task.bytes)),
        output_(gpu_.allocate(task.bytes)),
        tally_(gpu_.allocate(sizeof(Tally))) {
    result_.nccl_version = nccl_.version();
    try {
      gpu_.load_kernels();
    } catch (const CudaFailure& failure) {
      // Our build may be too new for this driver, which says nothing against the GPU.
      result_.unchecked = failure.what();
    }
  }

  void run(const Meeting& meet) {
    const auto id = meet(task_.rank == 0 ? nccl_.make_id() : "");
    if (!id) {
      result_.status = RankStatus::abandoned;
      return;
    }
    nccl_.join(*id, task_.rank, task_.ranks);
    run_pass(0, std::min(first_pass_bytes, task_.bytes));
    result_.seconds = run_pass(1, task_.bytes);
    // Wrong values do not end the passes: the other ranks would wait for us.
    for (int pass = 2; pass <= task_.passes; ++pass)
      result_.seconds = std::min(result_.seconds, run_pass(pass, task_.bytes));
  }

 private:
  double run_pass(int pass, std::size_t bytes) {
    Pattern pattern{static_cast<std::uint32_t>(task_.rank), static_cast<std::uint32_t>(task_.ranks),
                    static_cast<std::uint32_t>(pass)};
    auto quads = static_cast<std::uint32_t>(bytes / (4 * sizeof(std::uint32_t)));
    const bool checking = result_.unchecked.empty();
    if (checking) gpu_.launch("fill_contribution", {&input_, &output_, &quads, &pattern});
    gpu_.wait();
    const auto started = Clock::now();
    nccl_.all_reduce(gpu_, input_, output_, std::size_t{4} * quads);
    const double seconds = to_seconds(Clock::now() - started);
    if (checking) check_values(pattern, quads);
    return seconds;
  }

  void check_values(Pattern pattern, std::uint32_t quads) {
    Tally tally{0, 0, UINT32_MAX};
    gpu_.upload(tally_, &tally, sizeof tally);
    gpu_.launch("check_sums", {&output_, &quads, &pattern, &tally_});
    gpu_.download(&tally, tally_, sizeof tally);
    if (result_.status != RankStatus::ok || (tally.wrong == 0 && tally.checked == 4 * quads)) return;
    result_.status = RankStatus::wrong_values;
    if (tally.wrong == 0) {
      result_.problem = text("the GPU checked {} of {} elements", tally.checked, 4 * quads);
      return;
    }
    std::uint32_t got = 0;
    gpu_.download(&got, output_ + tally.first_wrong * sizeof got, sizeof got);
    result_.problem = text("{} of {} elements wrong; element {} is {:#010x} and should be {:#010x}", tally.wrong,
                           tally.checked, tally.first_wrong, got, pattern.sum(tally.first_wrong));
  }

  const RankTask& task_;
  RankResult& result_;
  Nccl nccl_;
  GpuContext gpu_;
  CUdeviceptr input_;
  CUdeviceptr output_;
  CUdeviceptr tally_;
};

}  // namespace

RankResult run_rank(const RankTask& task, const Meeting& meet) {
  RankResult result{.rank = task.rank};
  const auto fail = [&](RankStatus status, const std::exception& error) {
    if (result.status != RankStatus::ok) return;
    result.status = status;
    result.problem = error.what();
  };
  try {
    AllReduceCheck(task, result).run(meet);
  } catch (const LibraryError& error) {
    fail(RankStatus::unavailable, error);
  } catch (const CudaFailure& error) {
    fail(has(busy_errors, error.code()) ? RankStatus::unavailable : RankStatus::failed, error);
  } catch (const NcclFailure& error) {
    fail(error.is_remote() ? RankStatus::peer_failed : RankStatus::failed, error);
  }
  return result;
}

}  // namespace gpulaunch::kernels
