#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/base/text.hpp"
#include "launcher/model/settings.hpp"
#include "launcher/protocol/messages.hpp"
#include "launcher/server/rank_order.hpp"

namespace gpulaunch {

inline constexpr std::string_view duplicate_rank_refusal = "duplicate node rank";

// Who has joined a job, and in which order they rank.
class Roster {
 public:
  explicit Roster(message::Terms terms) : terms_(std::move(terms)), segments_(terms_.segment) {}

  // Why this node cannot be a member, or nothing. It may ask for the rank of a `replaceable` one.
  [[nodiscard]] std::optional<std::string> objection(const message::Join& join,
                                                     const std::set<MemberId>& replaceable) const;
  [[nodiscard]] std::vector<MemberId> claimants_of(std::optional<int> rank) const;
  void add(MemberId id, message::Join join, std::optional<int> last_rank);
  void remove(MemberId id);

  [[nodiscard]] const std::map<MemberId, message::Join>& members() const { return members_; }
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] const SegmentCount& segments() const { return segments_; }

  // By any member's user, for a fault in an earlier job.
  [[nodiscard]] bool is_remembered(MemberId id) const { return bad_hosts_.contains(members_.at(id).host); }

  // The scheduler's order; without one, the server's host and then natural host order.
  [[nodiscard]] std::vector<MemberId> in_order() const;
  // Picks as many as the job has room for, by rank. Remembered hosts are the first to be left as spares.
  std::vector<MemberId> choose_order(bool keeps_ranks);
  [[nodiscard]] std::vector<message::Assigned> assign(const std::vector<MemberId>& order) const;
  // Who is here and who is missing, in one line of bounded length.
  [[nodiscard]] std::string who_is_here() const;

 private:
  message::Terms terms_;
  std::map<MemberId, message::Join> members_;
  std::multimap<int, MemberId> asked_ranks_;
  std::map<MemberId, int> last_ranks_;
  std::vector<Location> last_locations_;  // by rank
  std::set<std::string> bad_hosts_;
  SegmentCount segments_;
};

}  // namespace gpulaunch
