#include "plugins/health/blame.hpp"

#include <algorithm>
#include <bit>
#include <map>
#include <set>

namespace gpulaunch::health {
namespace {

constexpr int most_hosts_for_all_pairs = 64;
constexpr int sampled_rounds = 16;
// One failure may be a link's, and two an unlucky host's.
constexpr std::size_t failures_to_convict = 3;

Pair ordered(Pair pair) { return std::minmax(pair.first, pair.second); }

// A round of a tournament in which everyone meets everyone: one seat stays, and the others turn.
Pairs tournament_round(const std::vector<int>& players, std::size_t round) {
  const std::size_t turning = players.size() - 1 + players.size() % 2;
  Pairs pairs;
  if (players.size() % 2 == 0 && !players.empty()) pairs.emplace_back(players[round % turning], players.back());
  for (std::size_t step = 1; 2 * step < turning && !players.empty(); ++step)
    pairs.emplace_back(players[(round + step) % turning], players[(round % turning + turning - step) % turning]);
  return pairs;
}

std::vector<Pairs> agenda_of(const InquiryTerms& terms) {
  std::vector<int> everyone(terms.hosts);
  for (int host = 0; host < terms.hosts; ++host) everyone[host] = host;
  const int whole = terms.hosts - 1 + terms.hosts % 2;
  const bool is_complete = terms.all_pairs && terms.hosts <= most_hosts_for_all_pairs;
  auto agenda = is_complete ? std::vector<Pairs>() : ring_pairs(terms.hosts);
  const int rounds = is_complete ? whole : sampled_rounds;
  for (int round = 0; terms.all_pairs && round < rounds; ++round)
    agenda.push_back(tournament_round(everyone, round * whole / rounds));
  return agenda;
}

// One kind of fault, among the hosts that are still in question.
class Case {
 public:
  template <class Judge>
  Case(const std::vector<bool>& in_question, const std::vector<std::vector<PairTest>>& rounds, Judge outcome_of)
      : in_question_(in_question),
        proven_(in_question.size()),
        failed_with_(in_question.size()),
        met_(in_question.size()) {
    for (const auto& round : rounds) {
      for (const auto& test : round) {
        const auto [a, b] = test.hosts;
        if (in_question_[a] && in_question_[b]) record(a, b, outcome_of(test));
      }
    }
    for (int host = 0; host < std::ssize(proven_); ++host) {
      if (proven_[host]) witnesses_.push_back(host);
    }
  }

  [[nodiscard]] bool nothing_works() const { return witnesses_.empty() && !links_.empty(); }

  [[nodiscard]] Blame verdict(int repeats) const {
    Blame blame;
    for (int host = 0; host < std::ssize(proven_); ++host) {
      if (is_convicted(host)) blame.hosts.push_back(host);
      if (is_suspect(host)) blame.unsettled.push_back(host);
    }
    for (const auto& [pair, record] : links_) {
      if (is_bad_link(pair, record) && record.failures >= repeats) blame.links.push_back(pair);
    }
    return blame;
  }

  // Each suspect with a proven host that it has not met, and then the links that need another try.
  [[nodiscard]] Pairs next_round(std::size_t number, int repeats) const {
    Pairs pairs;
    std::vector<bool> busy(proven_.size());
    const auto add = [&](int a, int b) {
      pairs.emplace_back(a, b);
      busy[a] = busy[b] = true;
    };
    std::vector<int> left_over;
    for (int host = 0; host < std::ssize(proven_); ++host) {
      if (!is_suspect(host)) continue;
      // The nearest first, which is likeliest to be on the same side of a split in the network.
      const auto nearest = std::ranges::lower_bound(witnesses_, host) - witnesses_.begin();
      for (std::size_t step = 0; step < witnesses_.size() && !busy[host] && pairs.size() < witnesses_.size(); ++step) {
        const int witness = witnesses_[(nearest + step) % witnesses_.size()];
        if (!busy[witness] && !met_[host].contains(witness)) add(host, witness);
      }
      if (!busy[host]) left_over.push_back(host);
    }
    for (const auto& [a, b] : tournament_round(left_over, number * 7 + 1)) {
      if (!met_[a].contains(b)) add(a, b);
    }
    for (const auto& [pair, record] : links_) {
      if (is_bad_link(pair, record) && record.failures < repeats && !busy[pair.first] && !busy[pair.second])
        add(pair.first, pair.second);
    }
    return pairs;
  }

 private:
  struct LinkRecord {
    int failures = 0;
    bool worked = false;
  };

  void record(int a, int b, PairOutcome outcome) {
    met_[a].insert(b);
    met_[b].insert(a);
    if (outcome == PairOutcome::works) proven_[a] = proven_[b] = links_[ordered({a, b})].worked = true;
    if (outcome != PairOutcome::fails) return;
    ++links_[ordered({a, b})].failures;
    failed_with_[a].insert(b);
    failed_with_[b].insert(a);
  }

  [[nodiscard]] bool is_convicted(int host) const {
    const std::size_t by_witnesses =
        std::ranges::count_if(failed_with_[host], [&](int partner) { return proven_[partner]; });
    return !proven_[host] && !witnesses_.empty() && by_witnesses >= std::min(failures_to_convict, witnesses_.size());
  }

  [[nodiscard]] bool is_suspect(int host) const {
    return !proven_[host] && !failed_with_[host].empty() && !is_convicted(host);
  }

  // Two hosts alone have nobody to prove them, and their link is all that can be named.
  [[nodiscard]] bool is_bad_link(Pair pair, const LinkRecord& record) const {
    return !record.worked && ((proven_[pair.first] && proven_[pair.second]) || proven_.size() == 2);
  }

  const std::vector<bool>& in_question_;
  std::vector<bool> proven_;
  std::vector<std::set<int>> failed_with_;
  std::vector<std::set<int>> met_;
  std::vector<int> witnesses_;
  std::map<Pair, LinkRecord> links_;
};

// By each host's best, so that one slow host among three does not set the standard.
double usual_rate(int hosts, const std::vector<std::vector<PairTest>>& rounds) {
  std::vector<double> best(hosts);
  for (const auto& round : rounds) {
    for (const auto& test : round) {
      for (const int host : {test.hosts.first, test.hosts.second})
        best[host] = std::max(best[host], test.bits_per_second);
    }
  }
  std::erase(best, 0.0);
  return median(best);
}

}  // namespace

InquiryStep inquire(const InquiryTerms& terms, const std::vector<std::vector<PairTest>>& rounds) {
  InquiryStep step;
  const auto agenda = agenda_of(terms);
  if (rounds.size() < agenda.size()) {
    step.next = agenda[rounds.size()];
    return step;
  }
  std::vector<bool> in_question(terms.hosts, true);
  constexpr int repeats_for_dead = 2;
  const Case dead(in_question, rounds, [](const PairTest& test) { return test.outcome; });
  step.dead = dead.verdict(repeats_for_dead);
  step.all_fail = dead.nothing_works() && terms.hosts > 2;
  step.next = dead.next_round(rounds.size(), repeats_for_dead);

  auto alive = in_question;
  for (const int host : step.dead.hosts) alive[host] = false;
  step.usual_bits_per_second = usual_rate(terms.hosts, rounds);
  const Case slow(alive, rounds, [&](const PairTest& test) {
    if (test.outcome != PairOutcome::works || test.bits_per_second == 0) return PairOutcome::untested;
    return test.bits_per_second < terms.straggler_ratio * step.usual_bits_per_second ? PairOutcome::fails
                                                                                     : PairOutcome::works;
  });
  // A slow link is often just a longer way, so only the full check follows one up.
  const int repeats_for_slow = terms.all_pairs ? 4 : 0;
  step.slow = slow.verdict(repeats_for_slow);
  if (!terms.all_pairs) step.slow.links.clear();
  if (step.next.empty()) step.next = slow.next_round(rounds.size(), repeats_for_slow);

  // When nothing has worked, a few more partners are enough to suspect the configuration.
  const std::size_t doublings = std::bit_width(static_cast<unsigned>(terms.hosts));
  if (rounds.size() >= agenda.size() + (step.all_fail ? 2 : doublings + 6)) step.next.clear();
  return step;
}

std::vector<Pairs> ring_pairs(int hosts) {
  if (hosts < 3) return std::vector<Pairs>(hosts / 2, {{0, 1}});
  std::vector<Pairs> rounds(2 + hosts % 2);
  for (int host = 0; host < hosts; ++host) {
    const bool closes_odd_ring = host == hosts - 1 && hosts % 2 == 1;
    rounds[closes_odd_ring ? 2 : host % 2].emplace_back(host, (host + 1) % hosts);
  }
  return rounds;
}

double median(std::vector<double> values) {
  if (values.empty()) return 0;
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace gpulaunch::health
