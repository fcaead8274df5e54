#include "plugins/health/blame.hpp"

#include <algorithm>
#include <bit>
#include <functional>
#include <map>
#include <set>

namespace gpulaunch::health {
namespace {

constexpr int most_hosts_for_all_pairs = 64;
constexpr int sampled_rounds = 16;
// One failure may be a link's, and two an unlucky host's.
constexpr std::size_t failures_to_convict = 3;

Pair ordered(Pair pair) { return std::minmax(pair.first, pair.second); }

// A round of a tournament in which everyone meets everyone: one host stays, and the others turn.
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

// Which pairs of hosts have a link of the kind in question. An empty one takes them all.
using LinkKind = std::function<bool(Pair)>;

// One kind of fault, among the hosts that are still in question.
class Case {
 public:
  template <class Judge>
  Case(const std::vector<bool>& in_question, const std::vector<std::vector<PairTest>>& rounds, Judge outcome_of,
       LinkKind kind = {})
      : in_question_(in_question),
        kind_(std::move(kind)),
        proven_(in_question.size()),
        failed_with_(in_question.size()),
        met_(in_question.size()) {
    for (const auto& round : rounds) {
      for (const auto& test : round) {
        const auto [a, b] = test.hosts;
        if (in_question_[a] && in_question_[b] && is_of_kind(a, b)) record(a, b, outcome_of(test));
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
      if (busy[a] || busy[b]) return;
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
        if (is_untried(host, witness)) add(host, witness);
      }
      if (!busy[host]) left_over.push_back(host);
    }
    for (const auto& [a, b] : tournament_round(left_over, number * 7 + 1)) {
      if (is_untried(a, b)) add(a, b);
    }
    // Few of a tournament's pairs may be of the kind.
    for (const auto& [a, b] : kind_ ? untried_among(left_over) : Pairs()) add(a, b);
    for (const auto& [pair, record] : links_) {
      if (is_bad_link(pair, record) && record.failures < repeats) add(pair.first, pair.second);
    }
    return pairs;
  }

 private:
  struct LinkRecord {
    int failures = 0;
    bool worked = false;
  };

  [[nodiscard]] bool is_of_kind(int a, int b) const { return !kind_ || kind_({a, b}); }
  [[nodiscard]] bool is_untried(int a, int b) const { return !met_[a].contains(b) && is_of_kind(a, b); }

  [[nodiscard]] Pairs untried_among(const std::vector<int>& hosts) const {
    Pairs pairs;
    for (const int a : hosts) {
      for (const int b : hosts) {
        if (a < b && is_untried(a, b)) pairs.emplace_back(a, b);
      }
    }
    return pairs;
  }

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
    if (proven_[host] || by_witnesses == 0) return false;
    const std::size_t within_reach =
        std::ranges::count_if(witnesses_, [&](int witness) { return is_of_kind(host, witness); });
    return by_witnesses >= std::min(failures_to_convict, within_reach);
  }

  [[nodiscard]] bool is_suspect(int host) const {
    return !proven_[host] && !failed_with_[host].empty() && !is_convicted(host);
  }

  // Two hosts alone have nobody to prove them, and their link is all that can be named.
  [[nodiscard]] bool is_bad_link(Pair pair, const LinkRecord& record) const {
    return !record.worked && ((proven_[pair.first] && proven_[pair.second]) || proven_.size() == 2);
  }

  const std::vector<bool>& in_question_;
  LinkKind kind_;
  std::vector<bool> proven_;
  std::vector<std::set<int>> failed_with_;
  std::vector<std::set<int>> met_;
  std::vector<int> witnesses_;
  std::map<Pair, LinkRecord> links_;
};

double upper_quartile(std::vector<double> values) {
  std::ranges::sort(values);
  return values.empty() ? 0 : values[values.size() * 3 / 4];
}

// Some links are inside a domain, and some are not.
bool has_both_kinds(const InquiryTerms& terms) {
  std::set<std::string> seen;
  bool shared = false;
  for (const auto& domain : terms.domains) shared = (!seen.insert(domain).second && !domain.empty()) || shared;
  return shared && seen.size() > 1;
}

// By each host's best, so that one slow host among three does not set the standard.
double usual_rate(int hosts, const std::vector<std::vector<PairTest>>& rounds, const LinkKind& kind) {
  std::vector<double> best(hosts);
  for (const auto& round : rounds) {
    for (const auto& test : round) {
      if (kind && !kind(test.hosts)) continue;
      for (const int host : {test.hosts.first, test.hosts.second})
        best[host] = std::max(best[host], test.bits_per_second);
    }
  }
  std::erase(best, 0.0);
  // The ring has few links between racks, and one slow host can be on half of them.
  return kind ? upper_quartile(best) : median(best);
}

void add_free_pairs(Pairs& round, const Pairs& more) {
  std::set<int> busy;
  for (const auto& [a, b] : round) busy.insert({a, b});
  std::ranges::copy_if(more, std::back_inserter(round),
                       [&](Pair pair) { return !busy.contains(pair.first) && !busy.contains(pair.second); });
}

// Fills in the step's slow hosts and links, and returns the tests that would settle more.
Pairs find_stragglers(const InquiryTerms& terms, const std::vector<std::vector<PairTest>>& rounds, InquiryStep& step) {
  std::vector<bool> in_question(terms.hosts, true);
  for (const int host : step.dead.hosts) in_question[host] = false;
  // A slow link is often just a longer way, so only the full check follows one up.
  const int repeats = terms.all_pairs ? 4 : 0;
  Pairs next;
  const auto judge = [&](const LinkKind& kind, double usual) {
    const auto outcome_of = [&](const PairTest& test) {
      if (test.outcome != PairOutcome::works || test.bits_per_second == 0) return PairOutcome::untested;
      return test.bits_per_second < terms.straggler_ratio * usual ? PairOutcome::fails : PairOutcome::works;
    };
    const Case slow(in_question, rounds, outcome_of, kind);
    add_free_pairs(next, slow.next_round(rounds.size(), repeats));
    auto blame = slow.verdict(repeats);
    if (!terms.all_pairs) blame.links.clear();
    return blame;
  };
  LinkKind network;
  if (has_both_kinds(terms)) network = [&](Pair pair) { return !terms.is_inside_domain(pair); };
  step.usual_bits_per_second = usual_rate(terms.hosts, rounds, network);
  step.slow = judge(network, step.usual_bits_per_second);
  if (!network) return next;
  const LinkKind nvlink = std::not_fn(network);
  step.usual_in_domain = std::max(usual_rate(terms.hosts, rounds, nvlink), step.usual_bits_per_second);
  step.slow_in_domain = judge(nvlink, step.usual_in_domain);
  std::erase_if(step.slow_in_domain.hosts, [&](int host) { return std::ranges::binary_search(step.slow.hosts, host); });
  return next;
}

}  // namespace

InquiryStep inquire(const InquiryTerms& terms, const std::vector<std::vector<PairTest>>& rounds) {
  InquiryStep step;
  const auto agenda = agenda_of(terms);
  if (rounds.size() < agenda.size()) {
    step.next = agenda[rounds.size()];
    return step;
  }
  const std::vector<bool> in_question(terms.hosts, true);
  constexpr int repeats_for_dead = 2;
  const Case dead(in_question, rounds, [](const PairTest& test) { return test.outcome; });
  step.dead = dead.verdict(repeats_for_dead);
  step.all_fail = dead.nothing_works() && terms.hosts > 2;
  step.next = dead.next_round(rounds.size(), repeats_for_dead);

  if (auto about_speed = find_stragglers(terms, rounds, step); step.next.empty()) step.next = std::move(about_speed);

  // When nothing has worked, a few more partners are enough to suspect the configuration.
  const std::size_t doublings = std::bit_width(static_cast<unsigned>(terms.hosts));
  if (rounds.size() >= agenda.size() + (step.all_fail ? 2 : doublings + 6)) step.next.clear();
  return step;
}

bool ring_has_straggler(const InquiryTerms& terms, const std::vector<double>& rates) {
  const int hosts = static_cast<int>(rates.size());
  if (hosts < 3) return false;
  std::vector<double> inside;
  std::vector<double> outside;
  // A sender may be done once its data is in a buffer, so only receivers set the network's standard.
  std::vector<double> received_from_outside;
  for (int host = 0; host < hosts; ++host) {
    const bool from_inside = terms.is_inside_domain({(host + hosts - 1) % hosts, host});
    (from_inside && terms.is_inside_domain({host, (host + 1) % hosts}) ? inside : outside).push_back(rates[host]);
    if (!from_inside) received_from_outside.push_back(rates[host]);
  }
  const auto lags = [&](const std::vector<double>& own, double standard) {
    return !own.empty() && std::ranges::min(own) < terms.straggler_ratio * standard;
  };
  // Against the upper quartile: one slow host is on two links, and this is only a suspicion. In a small rack it slows
  // every link, and shows only in that NVLink ought to be far ahead of the network.
  constexpr double least_lead_of_nvlink = 2;
  const double network = upper_quartile(received_from_outside);
  return lags(outside, network) || lags(inside, std::max(upper_quartile(inside), least_lead_of_nvlink * network));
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
