// Which nodes get a rank, and in which order. NCCL joins its rings in that order, and knows nothing of switches. No
// I/O.
#pragma once

#include "launcher/model/location.hpp"

namespace gpulaunch {

struct RankCandidate {
  Location location;
  std::optional<int> fixed_rank;
  std::optional<int> last_rank;
  bool is_last_choice = false;
  bool hosts_server = false;
};

struct RankRules {
  int room = 1;
  int segment = 1;
  bool keeps_ranks = false;              // workers have run under the last ones
  std::vector<Location> last_locations;  // by rank
};

// The places in `candidates` of those that are chosen, by rank. Nothing but a reason changes the candidates' own order.
std::vector<std::size_t> order_ranks(std::vector<RankCandidate> candidates, const RankRules& rules);

// Counts the nodes that make whole segments.
class SegmentCount {
 public:
  explicit SegmentCount(int segment) : segment_(std::max(segment, 1)) {}

  // Takes nodes away for a negative number.
  void add(const std::string& domain, int nodes = 1);
  [[nodiscard]] int usable() const { return usable_; }
  // How many can go, whichever they are, with `needed` still usable.
  [[nodiscard]] int expendable(int needed) const;
  [[nodiscard]] const std::map<std::string, int>& sizes() const { return sizes_; }

 private:
  int segment_;
  int usable_ = 0;
  std::map<std::string, int> sizes_;
};

}  // namespace gpulaunch
