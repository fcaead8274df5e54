// A node's ranks in a test of collectives, each in a process of its own. For probes alone.
#pragma once

#include <list>

#include "launcher/sdk/probe.hpp"
#include "plugins/libs/collective.hpp"

namespace gpulaunch {

// A rank sends {"ready": ID}, is sent the first rank's ID, and ends with its RankResult. One that cannot reach
// `progress` sends {"progress": N}. It then stays until it is killed.
struct RankLink {
  JsonLines& parent;
  std::atomic<int>& progress;
  Environment nccl_variables;  // that bring NCCL's log to us
  const CapturedOutput& output;
};

class LocalRanks {
 public:
  explicit LocalRanks(Timeouts timeouts);
  LocalRanks(const LocalRanks&) = delete;
  LocalRanks& operator=(const LocalRanks&) = delete;
  ~LocalRanks();

  void add(int number, const std::function<void(const RankLink&)>& work);
  CollectiveResult run(const Exchange& exchange);
  // Whether the other nodes would wait for these ranks in vain.
  [[nodiscard]] bool are_lost() const;

 private:
  struct Rank;

  void listen_while(bool (*is_awaited)(const Rank&));
  void hear(Rank& rank);
  void look_for_progress();
  [[nodiscard]] Instant deadline() const;
  [[nodiscard]] CollectiveResult results(bool collective_ran) const;

  std::list<Rank> ranks_;
  Timeouts timeouts_;
  Instant limit_;
  Instant last_progress_ = Clock::now();
  bool failed_ = false;
};

}  // namespace gpulaunch
