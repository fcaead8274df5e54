// Gathers an attempt's evidence from its nodes, once a worker has failed or the job hangs. No I/O.
#pragma once

#include <map>
#include <set>

#include "launcher/server/members.hpp"

namespace gpulaunch {

class Inquiry {
 public:
  // Asks these members, unless it has asked before. Then the deadline can only come nearer.
  void ask(const std::set<MemberId>& members, const message::CollectEvidence& request, Outbox& outbox, Instant now);
  void take(MemberId from, message::Evidence evidence);
  void take(std::vector<AwaitedKey> keys) { evidence_.awaited_keys = std::move(keys); }
  // All of a member's workers have ended. Those of which nothing else is known exited with 0.
  void node_finished(const message::Assigned& place, const message::Join& join, Instant now);
  void excuse(MemberId member) { owing_.erase(member); }

  [[nodiscard]] bool has_asked() const { return asked_at_ != never; }
  [[nodiscard]] bool is_over(Instant now) const { return owing_.empty() || now >= deadline_; }
  [[nodiscard]] Instant deadline() const { return owing_.empty() ? never : deadline_; }
  [[nodiscard]] JobEvidence evidence(const Members& members) const;

 private:
  struct FinishedNode {
    std::string host;
    int first_rank = 0;
    int workers = 0;
    Instant at;
  };

  JobEvidence evidence_;
  std::set<int> known_ranks_;
  std::vector<FinishedNode> finished_;
  std::set<MemberId> owing_;
  Instant asked_at_ = never;
  Instant deadline_ = never;
};

}  // namespace gpulaunch
