// One rank of the all-reduce check. For probes alone.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "launcher/base/json.hpp"

namespace gpulaunch::kernels {

struct RankTask {
  std::string nccl;  // the library's path
  int device = 0;
  int rank = 0;
  int ranks = 1;
  std::size_t bytes = 0;
  int passes = 1;
};

enum class RankStatus {
  ok,
  wrong_values,
  failed,       // a CUDA or NCCL error, or a crash
  peer_failed,  // NCCL blames another rank
  timed_out,
  unavailable,  // the check cannot run: the GPU is busy, or NCCL does not load
  abandoned,    // another rank did not get as far as the collective
};
GPULAUNCH_JSON_ENUM(RankStatus, "ok", "wrong_values", "failed", "peer_failed", "timed_out", "unavailable", "abandoned")

struct RankResult {
  RankStatus status = RankStatus::ok;
  int rank = 0;
  std::string problem;
  std::string unchecked;  // why our kernels could not check the values
  int nccl_version = 0;
  double seconds = 0;  // of the fastest full-size all-reduce
};
GPULAUNCH_JSON(RankResult, status, rank, problem, unchecked, nccl_version, seconds)

// Called once the rank is ready, with NCCL's unique id on rank 0. Returns rank 0's, or nothing to call the check off.
using Meeting = std::function<std::optional<std::string>(const std::string& own_id)>;

RankResult run_rank(const RankTask& task, const Meeting& meet);

}  // namespace gpulaunch::kernels
