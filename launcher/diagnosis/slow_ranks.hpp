// Finds the ranks that hold a job back, in their summaries. No I/O and no clock.
//
// In a collective everyone waits for the last, so the late rank is the one with the most work outside collectives. One
// that is late only because it waited in another group has no more work than its peers, and is not named.
#pragma once

#include <map>
#include <span>
#include <unordered_map>

#include "launcher/base/time.hpp"
#include "launcher/model/activity.hpp"

namespace gpulaunch {

using Summaries = std::span<const RankSummary* const>;

// How a rank compares with its peers.
struct Lateness {
  double seconds = 0;  // in each step
  double step_seconds = 0;
  bool is_on_gpu = false;
  // For so long it must stay late before it is named. Nothing when it is not late, or has a reason to be.
  std::optional<double> proof_seconds;
};

// By rank. It leaves out ranks without peers: a group counts only when all its members make the same calls in a step.
std::unordered_map<int, Lateness> compare_ranks(Summaries ranks);

class SlowRanks {
 public:
  struct Changes {
    std::vector<int> slowed;
    std::vector<int> recovered;
  };

  // About once a second.
  Changes judge(Summaries ranks, Instant now);
  [[nodiscard]] bool is_slow(int rank) const;
  // Null for a rank without peers.
  [[nodiscard]] const Lateness* lateness_of(int rank) const;

 private:
  struct Record {
    Instant differs_since = never;  // from what we last said of it
    int times_named = 0;
    bool is_slow = false;
  };

  std::unordered_map<int, Lateness> lateness_;
  std::map<int, Record> records_;
};

}  // namespace gpulaunch
