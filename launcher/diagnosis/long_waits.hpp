// Who has waited long in a running job, and for whom. No I/O and no clock.
#pragma once

#include "launcher/diagnosis/slow_ranks.hpp"

namespace gpulaunch {

inline constexpr std::uint32_t long_wait_seconds = 30;

struct LongWait {
  std::uint32_t seconds = 0;
  std::vector<int> waiting;
  std::string call;  // that the nearest of them is in
  bool calls_differ = false;
  std::vector<int> awaited;  // they wait for nobody: the heads of every chain of waits
  // All that still run wait in collectives, of which one needs a rank that has exited.
  bool is_hopeless = false;
};

std::optional<LongWait> find_long_wait(Summaries ranks, int world_size);

// "all_reduce number 12"; empty for a rank that does not wait.
std::string describe_awaited_call(const RankSummary& rank);
RankView view_of(const RankSummary& rank);

}  // namespace gpulaunch
