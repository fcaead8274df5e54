// Watches one attempt's ranks through their summaries, and tells the job what it sees. No I/O.
#pragma once

#include "launcher/diagnosis/long_waits.hpp"
#include "launcher/server/members.hpp"

namespace gpulaunch {

class JobWatch {
 public:
  JobWatch(Members& members, Outbox& outbox, int attempt, Instant now)
      : members_(members), outbox_(outbox), attempt_(attempt), next_sweep_(now), next_overview_(now) {}

  void hear(MemberId from, std::vector<RankSummary> ranks, std::string why_no_profiler, Instant now);
  void take(MemberId from, message::Seen seen, Instant now);
  void take(MemberId from, Findings findings);
  // They send no more summaries.
  void workers_ended(MemberId member);
  // Both at each heartbeat. The first sends what is due, and goes on while the workers are stopped.
  void pass_on(Instant now);
  void sweep(Instant now);
  // Asks these members for their workers' stacks, unless that is under way.
  void take_stacks(const std::set<MemberId>& members, Instant now);

  [[nodiscard]] bool is_taking_stacks() const;
  // Empty, unless the job can be proved never to go on.
  [[nodiscard]] const std::string& why_hopeless() const { return why_hopeless_; }
  // The longest that a rank has waited in a collective.
  [[nodiscard]] double longest_wait() const { return longest_wait_; }
  [[nodiscard]] std::string why_no_profiler(MemberId member) const;
  void describe(message::JobView& view) const;

 private:
  struct NodeRanks {
    std::string host;
    Instant heard;
    std::vector<RankSummary> ranks;
    std::string why_no_profiler;
  };
  // A question to some members, and what to make of their answers.
  struct Look {
    enum class Purpose { slow_rank, long_wait, stacks };
    Purpose purpose = Purpose::stacks;
    std::set<MemberId> owing;
    Instant deadline;
    message::Seen seen;
    std::vector<int> slow;  // the latest first
    LongWait wait;
  };

  [[nodiscard]] std::vector<const RankSummary*> summaries(Instant heard_since) const;
  [[nodiscard]] std::vector<RankView> views() const;
  [[nodiscard]] MemberId member_of(int rank) const;
  [[nodiscard]] const RankSummary& summary_of(int rank) const;
  [[nodiscard]] std::vector<std::vector<int>> by_node(const std::vector<int>& ranks) const;
  void judge_paces(Summaries ranks, Instant now);
  void judge_waits(Summaries ranks, Instant now);
  void ask(Look look, Instant now);
  void conclude_looks(Instant now);
  void name_slow_rank(const Look& look);
  void note_long_wait(const Look& look);

  Members& members_;
  Outbox& outbox_;
  int attempt_;
  int world_size_ = 1;
  Instant next_sweep_;
  Instant next_overview_;
  std::map<MemberId, NodeRanks> nodes_;
  std::map<int, MemberId> by_first_rank_;
  std::map<int, Look> looks_;
  int looks_made_ = 0;

  SlowRanks slow_;
  std::map<int, message::Notice> slow_notices_;  // by the first of their ranks
  std::optional<message::Notice> wait_notice_;
  std::uint32_t next_note_seconds_ = long_wait_seconds;
  std::map<std::string, unsigned> waits_seen_;
  double longest_wait_ = 0;
  std::string why_hopeless_;
  Findings unsent_;
  Findings findings_;
  std::optional<JobEvidence> stacks_;
};

}  // namespace gpulaunch
