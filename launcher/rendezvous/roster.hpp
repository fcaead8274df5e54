#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/rendezvous/messages.hpp"

namespace gpulaunch {

// One agent's connection. Never used twice.
using MemberId = std::uint64_t;

inline constexpr int max_nodes_in_job = 65536;
inline constexpr int max_workers_on_node = 4096;

// Who has joined a job, and in which order they rank.
class Roster {
 public:
  explicit Roster(message::Terms terms) : terms_(std::move(terms)) {}

  // Why this node cannot be a member, or nothing.
  [[nodiscard]] std::optional<std::string> objection(const message::Join& join) const;
  void add(MemberId id, message::Join join);
  void remove(MemberId id);

  [[nodiscard]] const std::map<MemberId, message::Join>& members() const { return members_; }
  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }

  // Nodes that asked for a rank get it. The others fill the gaps, in the scheduler's order; without one, the server's
  // host and then natural host order.
  [[nodiscard]] std::vector<MemberId> rank_order() const;
  [[nodiscard]] std::vector<message::Assigned> assign(const std::vector<MemberId>& order) const;
  // Who is here and who is missing, in one line of bounded length.
  [[nodiscard]] std::string attendance() const;

 private:
  message::Terms terms_;
  std::map<MemberId, message::Join> members_;
  std::multimap<int, MemberId> asked_ranks_;
};

}  // namespace gpulaunch
