// What the server makes of its members' progress, and of their stacks once the job has hung. No I/O.
#pragma once

#include <map>
#include <set>

#include "launcher/base/time.hpp"
#include "launcher/server/roster.hpp"

namespace gpulaunch {

// Watches one attempt.
class HangDetector {
 public:
  HangDetector(int attempt, Instant now) : attempt_(attempt), last_progress_(now) {}

  void hear(MemberId member, message::Progress progress, Instant now);
  [[nodiscard]] Instant last_progress() const { return last_progress_; }
  // Each is given once.
  Strings take_warnings(const Roster& roster, const std::set<MemberId>& busy);

  void add(const std::string& host, message::Traces traces);
  // Groups the equal stacks, and names the odd rank out. `unheard` are hosts that sent none.
  [[nodiscard]] Failure describe_hang(double seconds, const Strings& unheard) const;

 private:
  struct HostTrace {
    std::string host;
    message::RankTrace trace;
  };

  int attempt_;
  Instant last_progress_;
  std::map<MemberId, message::Progress> progress_;
  std::set<int> named_as_stopped_;
  bool named_the_absent_ = false;
  std::map<int, HostTrace> traces_;
  std::string nccl_status_;
};

// "0-3, 7"
std::string describe_ranks(const std::vector<int>& ascending);

}  // namespace gpulaunch
