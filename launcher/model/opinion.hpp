// What the leader asks of each node for a second opinion, and what it hears.
#pragma once

#include <string>

#include "launcher/base/json.hpp"

namespace gpulaunch {

// Seconds. Progress renews the first two, and nothing renews the last.
struct Timeouts {
  double starting = 0;  // until the first collective is under way
  double running = 0;
  double at_most = 0;

  bool operator==(const Timeouts&) const = default;
};
GPULAUNCH_JSON(Timeouts, starting, running, at_most)

struct OpinionTask {
  int first_rank = 0;
  int local_ranks = 1;
  int ranks = 1;
  std::string address;     // of rank 0
  bool collective = true;  // false: each rank only computes on its GPU
  bool over_gpus = true;   // every node has some
  Timeouts timeouts;
};
GPULAUNCH_JSON(OpinionTask, first_rank, local_ranks, ranks, address, collective, over_gpus, timeouts)

// From the one that says most about the job.
enum class OpinionResult { wrong_values, failed, unavailable, hung, abandoned, passed };
GPULAUNCH_JSON_ENUM(OpinionResult, "wrong_values", "failed", "unavailable", "hung", "abandoned", "passed")

struct Opinion {
  OpinionResult result = OpinionResult::passed;
  bool gpus_work = true;  // whatever went wrong, it was in the collective
  std::string stack;      // "torch 2.11.0+cu130"
  std::string problem;
  std::string transport;
  double bus_gigabytes_per_second = 0;

  [[nodiscard]] bool passed() const { return result == OpinionResult::passed; }
};
GPULAUNCH_JSON(Opinion, result, gpus_work, stack, problem, transport, bus_gigabytes_per_second)

}  // namespace gpulaunch
