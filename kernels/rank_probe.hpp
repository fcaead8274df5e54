// One rank of the GPU check: its own GPU, and then the collectives. For probes alone.
#pragma once

#include <atomic>
#include <functional>
#include <optional>

#include "kernels/local_checks.hpp"

namespace gpulaunch::kernels {

struct RankTask {
  std::string nccl;  // the library's path; empty for the local checks alone
  int device = 0;
  int rank = 0;
  int ranks = 1;
  std::size_t bytes = 0;
  int passes = 1;
  int neighbour_distance = 0;  // in ranks, to the same GPU of the next host; 0 not to time it
  bool sweep = false;
  LocalTask local;
  double sweep_seconds = 0;  // on a slow network, the passes and the sweep are each cut down to about this
  std::string cuda_runtime;  // to load before NCCL
  std::string setting;       // NAME=value, for NCCL to try
};
GPULAUNCH_SPARSE_JSON(RankTask, nccl, device, rank, ranks, bytes, passes, neighbour_distance, sweep, local,
                      sweep_seconds, cuda_runtime, setting)

// A rank's progress in ncclCommInitRank, and once its first collective has made its connections.
inline constexpr int joining = 1;
inline constexpr int under_way = 3;

enum class RankStatus {
  ok,
  wrong_values,
  gpu_failed,   // a CUDA error, or a crash
  failed,       // an NCCL error
  peer_failed,  // NCCL blames another rank
  timed_out,
  unavailable,  // the check cannot run: the GPU is busy, or NCCL does not load
  abandoned,    // another rank did not get as far as the collective
};
GPULAUNCH_JSON_ENUM(RankStatus, "ok", "wrong_values", "gpu_failed", "failed", "peer_failed", "timed_out", "unavailable",
                    "abandoned")

struct SweepPoint {
  std::string operation;  // "all_reduce", "all_gather" or "all_to_all"
  std::size_t bytes = 0;  // of the whole array
  double seconds = 0;

  bool operator==(const SweepPoint&) const = default;
};
GPULAUNCH_JSON(SweepPoint, operation, bytes, seconds)

struct RankResult {
  RankStatus status = RankStatus::ok;
  int rank = 0;
  std::string problem;
  std::string unchecked;  // why our kernels could not check the values
  int nccl_version = 0;
  double seconds = 0;  // of the fastest full-size all-reduce
  double neighbour_bits_per_second = 0;
  std::vector<SweepPoint> sweep;
  LocalResult local;
  // For one that timed out
  int progress = 0;
  bool frozen = false;  // its process is stopped
  double idle_seconds = 0;
  // For one that failed
  Strings nccl_warnings;
};
GPULAUNCH_SPARSE_JSON(RankResult, status, rank, problem, unchecked, nccl_version, seconds, neighbour_bits_per_second,
                      sweep, local, progress, frozen, idle_seconds, nccl_warnings)

// Called once the rank is ready, with NCCL's unique id on rank 0. Returns rank 0's, or nothing to call the check off.
using Meeting = std::function<std::optional<std::string>(const std::string& own_id)>;

// `progress` is for a parent that has to say where a silent rank got to.
RankResult run_rank(const RankTask& task, const Meeting& meet, std::atomic<int>& progress);

// In GB/s, as nccl-tests defines it.
double bus_bandwidth(const SweepPoint& point, int ranks);

}  // namespace gpulaunch::kernels
