// Finds the bad hosts and links from tests in pairs, whatever the test is. No I/O.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace gpulaunch::health {

using Pair = std::pair<int, int>;
// No host is in two of them, so they run at once.
using Pairs = std::vector<Pair>;

enum class PairOutcome { works, fails, untested };

struct PairTest {
  Pair hosts;
  PairOutcome outcome = PairOutcome::works;
  double bits_per_second = 0;  // of the slower direction
};

struct InquiryTerms {
  int hosts = 0;
  bool all_pairs = false;  // sampled above 64 hosts
  double straggler_ratio = 0;
  // Each host's NVLink domain, if any. Links inside one are many times faster, so they are judged apart from the
  // others.
  std::vector<std::string> domains;

  [[nodiscard]] bool is_inside_domain(Pair pair) const {
    return !domains.empty() && !domains[pair.first].empty() && domains[pair.first] == domains[pair.second];
  }
};

struct Blame {
  std::vector<int> hosts;  // each failed with several partners that work with others, and with none did it work
  Pairs links;             // between hosts that work with others, and failed every time
  std::vector<int> unsettled;
};

struct InquiryStep {
  Pairs next;  // none: the verdict stands
  bool all_fail = false;
  Blame dead;
  Blame slow;  // over the network
  double usual_bits_per_second = 0;
  Blame slow_in_domain;
  double usual_in_domain = 0;
};

// `rounds` are the results of each earlier step's `next`.
InquiryStep inquire(const InquiryTerms& terms, const std::vector<std::vector<PairTest>>& rounds);

// Whether the ring's rates call for an inquiry. Each is a host's, as it receives from the previous and sends to the
// next.
bool ring_has_straggler(const InquiryTerms& terms, const std::vector<double>& rates);

// Rounds that together cover every link of the ring.
std::vector<Pairs> ring_pairs(int hosts);
// The lower of the two middle ones; 0 for none.
double median(std::vector<double> values);

}  // namespace gpulaunch::health
