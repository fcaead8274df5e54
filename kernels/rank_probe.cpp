#include "kernels/rank_probe.hpp"

#include <dlfcn.h>

#include "kernels/communicator.hpp"

namespace gpulaunch::kernels {
namespace {

// NCCL makes its connections in the first collective, and uses another protocol for small ones.
constexpr std::size_t first_pass_bytes = 64U << 10U;
constexpr std::size_t neighbour_bytes = 8U << 20U;
constexpr std::size_t enough_for_nccl = 1U << 30U;
constexpr int timed_passes = 3;
constexpr auto closing_timeout = 2s;
// Each rank keeps a connection, with its buffers, to every other.
constexpr int most_ranks_in_all_to_all = 256;

template <class Pass>
double fastest_of(int passes, Pass pass) {
  double seconds = pass();
  while (--passes > 0) seconds = std::min(seconds, pass());
  return seconds;
}

// Wrong values end nothing early: the other ranks would wait for us.
class CollectiveChecks {
 public:
  CollectiveChecks(const RankTask& task, GpuContext& gpu, RankResult& result, std::atomic<int>& progress)
      : task_(task),
        gpu_(gpu),
        result_(result),
        nccl_(task.nccl, progress),
        input_(gpu.allocate(task.bytes)),
        output_(gpu.allocate(task.bytes)) {
    result_.nccl_version = nccl_.version();
  }

  void run(const Meeting& meet) {
    const auto id = meet(task_.rank == 0 ? nccl_.make_id() : "");
    if (!id) {
      result_.status = RankStatus::abandoned;
      return;
    }
    nccl_.join(gpu_, *id, task_.rank, task_.ranks);
    all_reduce(std::min(first_pass_bytes, task_.bytes));
    if (task_.sweep) pass_seconds_ = agree_on(all_reduce(task_.bytes));
    const int passes = static_cast<int>(std::clamp(task_.sweep_seconds / pass_seconds_, 1.0, 1.0 * task_.passes));
    result_.seconds = fastest_of(task_.sweep ? passes : task_.passes, [&] { return all_reduce(task_.bytes); });
    if (task_.neighbour_distance > 0) time_neighbours();
    if (task_.sweep) sweep();
  }

  // A rank's collective can end while its last bytes are still on their way to another node, and leaving would cut them
  // off. So all do one more, which may suffer that. False when it did, and the GPU's stream may be stuck.
  bool part() {
    if (task_.ranks == 1 || result_.status == RankStatus::abandoned) return true;
    const auto bytes = std::min(first_pass_bytes, task_.bytes);
    try {
      nccl_.all_reduce(input_.slice(0, bytes), output_.slice(0, bytes), Clock::now() + closing_timeout);
    } catch (const NcclFailure&) {
      return false;
    }
    return true;
  }

 private:
  [[nodiscard]] bool is_checking() const { return result_.unchecked.empty(); }

  void judge(const char* operation) {
    const auto wrong = is_checking() ? gpu_.take_verdict() : "";
    if (wrong.empty() || result_.status != RankStatus::ok) return;
    result_.status = RankStatus::wrong_values;
    result_.problem = text("the {} had {}", operation, wrong);
  }

  // The same on every rank for one pass, and different for each sender and receiver.
  [[nodiscard]] Filling filling(int from, int to) const { return {(pass_ * task_.ranks + from) * task_.ranks + to}; }

  double all_reduce(std::size_t bytes) {
    auto [input, output] = std::pair(input_.slice(0, bytes), output_.slice(0, bytes));
    Pattern pattern{static_cast<Word>(task_.rank), static_cast<Word>(task_.ranks), ++pass_};
    auto quads = input.quads();
    if (is_checking()) gpu_.launch("fill_contribution", {&input.start, &output.start, &quads, &pattern});
    const double seconds = nccl_.all_reduce(input, output);
    if (is_checking()) gpu_.check("check_sums", output, pattern);
    judge("all-reduce");
    return seconds;
  }

  // The mean of the ranks' times, so that all plan the same passes.
  double agree_on(double seconds) {
    std::array<Word, 4> words{static_cast<Word>(std::min(seconds, 30.0) * 1e3)};
    const auto [input, output] = std::pair(input_.slice(0, sizeof words), output_.slice(0, sizeof words));
    gpu_.upload(input, words.data());
    nccl_.all_reduce(input, output);
    gpu_.download(words.data(), output);
    return std::max(words.front() / 1e3 / task_.ranks, 1e-3);
  }

  double redistribute(std::size_t share, bool to_each_its_own) {
    ++pass_;
    for (int to = 0; is_checking() && to < (to_each_its_own ? task_.ranks : 1); ++to)
      gpu_.fill(input_.slice(to, share), filling(task_.rank, to));
    const double seconds = to_each_its_own ? nccl_.all_to_all(input_.slice(0, share * task_.ranks), output_)
                                           : nccl_.all_gather(input_.slice(0, share), output_);
    for (int from = 0; is_checking() && from < task_.ranks; ++from)
      gpu_.check("check_memory", output_.slice(from, share), filling(from, to_each_its_own ? task_.rank : 0));
    judge(to_each_its_own ? "all-to-all" : "all-gather");
    return seconds;
  }

  void time_neighbours() {
    const auto bytes = std::min(neighbour_bytes, task_.bytes);
    const double seconds = fastest_of(timed_passes, [&] {
      // So that all start together, and none is timed waiting for a slow rank's last pass.
      all_reduce(sizeof(Word) * 4);
      return nccl_.shift(input_.slice(0, bytes), output_.slice(0, bytes), task_.neighbour_distance);
    });
    result_.neighbour_bits_per_second = 8.0 * static_cast<double>(bytes) / seconds;
  }

  void sweep() {
    constexpr std::size_t step = 8;
    constexpr std::size_t smallest = 32U << 10U;
    for (auto most = task_.bytes; most >= smallest; most /= step) {
      const auto share = most / task_.ranks / 16 * 16;
      const auto bytes = share * task_.ranks;
      if (share == 0) break;
      const double pass = pass_seconds_ * static_cast<double>(most) / static_cast<double>(task_.bytes);
      if (3 * timed_passes * pass > task_.sweep_seconds) continue;
      result_.sweep.push_back({"all_reduce", bytes, fastest_of(timed_passes, [&] { return all_reduce(bytes); })});
      result_.sweep.push_back(
          {"all_gather", bytes, fastest_of(timed_passes, [&] { return redistribute(share, false); })});
      if (task_.ranks <= most_ranks_in_all_to_all)
        result_.sweep.push_back(
            {"all_to_all", bytes, fastest_of(timed_passes, [&] { return redistribute(share, true); })});
    }
  }

  const RankTask& task_;
  GpuContext& gpu_;
  RankResult& result_;
  Communicator nccl_;
  Buffer input_;
  Buffer output_;
  Word pass_ = 0;
  double pass_seconds_ = 1;  // of a full-size all-reduce
};

void run_collectives(CollectiveChecks& collectives, const GpuContext& gpu, const Meeting& meet) {
  try {
    collectives.run(meet);
  } catch (const NcclFailure& failure) {
    // Only the driver's figure shows a busy GPU: NCCL also says "out of memory" when a switch has no multicast slot.
    if (!failure.is_cudas() || gpu.free_bytes() >= enough_for_nccl) throw;
    throw CudaFailure(CUDA_ERROR_OUT_OF_MEMORY, "a GPU's memory is in use");
  }
}

// A plugin that needs it says so itself.
void load_if_possible(const std::string& library) {
  if (!library.empty()) ::dlopen(library.c_str(), RTLD_LAZY | RTLD_GLOBAL);
}

void check_gpu(const RankTask& task, const Meeting& meet, std::atomic<int>& progress, RankResult& result) {
  GpuContext gpu(task.device);
  try {
    gpu.load_kernels();
  } catch (const CudaFailure& failure) {
    // Our build may be too new for this driver, which says nothing against the GPU.
    result.unchecked = failure.what();
  }
  if (result.unchecked.empty()) run_quick_checks(gpu, task.local, result.local);
  if (!task.nccl.empty()) {
    load_if_possible(task.cuda_runtime);
    CollectiveChecks collectives(task, gpu, result, progress);
    run_collectives(collectives, gpu, meet);
    if (!collectives.part()) {
      if (task.local.burn_seconds > 0)
        result.local.skipped.emplace_back("the GPU's long tests: another rank left NCCL early");
      return;
    }
  }
  // Last, since they take most of the memory.
  ++progress;
  if (result.unchecked.empty()) run_full_checks(gpu, task.local, result.local);
}

}  // namespace

RankResult run_rank(const RankTask& task, const Meeting& meet, std::atomic<int>& progress) {
  RankResult result{.rank = task.rank};
  const auto fail = [&](RankStatus status, const std::exception& error) {
    if (result.status != RankStatus::ok) return;
    result.status = status;
    result.problem = error.what();
  };
  try {
    check_gpu(task, meet, progress, result);
  } catch (const LibraryError& error) {
    fail(RankStatus::unavailable, error);
  } catch (const CudaFailure& error) {
    fail(error.is_busy() ? RankStatus::unavailable : RankStatus::gpu_failed, error);
  } catch (const NcclFailure& error) {
    fail(error.is_remote() ? RankStatus::peer_failed : RankStatus::failed, error);
  }
  return result;
}

double bus_bandwidth(const SweepPoint& point, int ranks) {
  const double factor = (point.operation == "all_reduce" ? 2.0 : 1.0) * (ranks - 1) / ranks;
  return static_cast<double>(point.bytes) / point.seconds * factor / 1e9;
}

}  // namespace gpulaunch::kernels
