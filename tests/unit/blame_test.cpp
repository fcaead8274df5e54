#include "plugins/health/blame.hpp"

#include <doctest/doctest.h>

#include <bit>
#include <numeric>
#include <random>
#include <set>

#include "launcher/base/ranges.hpp"

namespace {

using namespace gpulaunch;
using namespace gpulaunch::health;

struct Cluster {
  int hosts = 0;
  std::vector<int> dead;
  std::vector<int> slow;
  Pairs broken_links;
  double hiccups = 0;  // the share of healthy tests that come out slow
  bool all_pairs = false;
};

struct Inquest {
  InquiryStep verdict;
  unsigned rounds = 0;
};

Inquest simulate(const Cluster& cluster, std::mt19937& random) {
  std::vector<std::vector<PairTest>> rounds;
  std::uniform_real_distribution<> noise(0.6, 1);
  while (true) {
    auto step = inquire({cluster.hosts, cluster.all_pairs, 0.3}, rounds);
    if (step.next.empty()) return {std::move(step), static_cast<unsigned>(rounds.size())};
    std::set<int> busy;
    auto& tests = rounds.emplace_back();
    for (const auto& [a, b] : step.next) {
      busy.insert({a, b});
      const bool fails = has(cluster.dead, a) || has(cluster.dead, b) ||
                         has(cluster.broken_links, Pair(std::min(a, b), std::max(a, b)));
      const bool lags =
          has(cluster.slow, a) || has(cluster.slow, b) || std::bernoulli_distribution(cluster.hiccups)(random);
      tests.push_back(
          {{a, b}, fails ? PairOutcome::fails : PairOutcome::works, fails ? 0 : noise(random) * (lags ? 1e9 : 1e10)});
    }
    REQUIRE(busy.size() == 2 * step.next.size());
  }
}

// Side by side for an odd seed, as when a switch fails.
std::vector<int> pick_hosts(int hosts, int count, unsigned seed, std::mt19937& random) {
  std::vector<int> all(hosts);
  std::iota(all.begin(), all.end(), 0);
  if (seed % 2 == 0) std::ranges::shuffle(all, random);
  std::ranges::rotate(all, all.begin() + static_cast<int>(random() % hosts));
  all.resize(count);
  return all;
}

std::vector<int> in_order(std::vector<int> hosts) {
  std::ranges::sort(hosts);
  return hosts;
}

// A letter for each host's rack. Links inside one are 10 times faster.
struct Racks {
  std::string layout;
  int slow_nvlink = -1;
  int slow_network = -1;

  [[nodiscard]] InquiryTerms terms(bool all_pairs) const {
    return {static_cast<int>(layout.size()), all_pairs, 0.3,
            collect(layout, [](char rack) { return std::string(1, rack); })};
  }

  [[nodiscard]] double rate(int a, int b) const {
    if (layout[a] == layout[b]) return a == slow_nvlink || b == slow_nvlink ? 4e10 : 1e12;
    return a == slow_network || b == slow_network ? 1e10 : 1e11;
  }

  [[nodiscard]] bool stands_out() const {
    const int hosts = static_cast<int>(layout.size());
    std::vector<double> rates(hosts);
    for (int host = 0; host < hosts; ++host)
      rates[host] = std::min(rate(host, (host + 1) % hosts), rate(host, (host + hosts - 1) % hosts));
    return ring_has_straggler(terms(false), rates);
  }

  [[nodiscard]] InquiryStep verdict(bool all_pairs) const {
    std::vector<std::vector<PairTest>> rounds;
    while (true) {
      auto step = inquire(terms(all_pairs), rounds);
      if (step.next.empty()) return step;
      rounds.push_back(collect(
          step.next, [&](Pair pair) { return PairTest{pair, PairOutcome::works, rate(pair.first, pair.second)}; }));
    }
  }
};

}  // namespace

TEST_CASE("pair rounds cover every link of the ring") {
  for (int size = 3; size < 12; ++size) {
    std::set<int> senders;
    for (const auto& round : ring_pairs(size)) {
      for (const auto& [from, to] : round) {
        CHECK(to == (from + 1) % size);
        senders.insert(from);
      }
    }
    CHECK(std::ssize(senders) == size);
  }
}

TEST_CASE("up to a quarter of the hosts, dead or slow, are named in logarithmically many rounds, and nobody else") {
  for (const int hosts : {3, 4, 5, 8, 13, 64, 257, 1024}) {
    unsigned most_rounds = 0;
    for (unsigned seed = 0; seed < (hosts < 100 ? 200U : 20U); ++seed) {
      CAPTURE(hosts);
      CAPTURE(seed);
      std::mt19937 random(seed);
      const auto faulty = pick_hosts(hosts, 1 + static_cast<int>(random() % std::max(hosts / 4, 1)), seed, random);
      const auto split = faulty.begin() + static_cast<int>(random() % (faulty.size() + 1));
      const Cluster cluster{hosts, in_order({faulty.begin(), split}), in_order({split, faulty.end()})};
      const auto [verdict, rounds] = simulate(cluster, random);
      CHECK(verdict.dead.hosts == cluster.dead);
      CHECK(verdict.slow.hosts == cluster.slow);
      CHECK(verdict.dead.links.empty());
      most_rounds = std::max(most_rounds, rounds);
    }
    CHECK(most_rounds <= 5 + std::bit_width(static_cast<unsigned>(hosts)));
  }
}

TEST_CASE("no healthy host is blamed, however many others fail") {
  for (unsigned seed = 0; seed < 600; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const int hosts = 2 + static_cast<int>(random() % 40);
    const Cluster cluster{.hosts = hosts,
                          .dead = pick_hosts(hosts, static_cast<int>(random() % (hosts + 1)), seed, random),
                          .hiccups = 0.02};
    const auto verdict = simulate(cluster, random).verdict;
    for (const int host : verdict.dead.hosts) CHECK(has(cluster.dead, host));
    if (cluster.dead.empty()) CHECK(verdict.slow.hosts.empty());
    if (hosts > 2 && std::ssize(cluster.dead) == hosts) CHECK(verdict.all_fail);
  }
}

TEST_CASE("a broken link is named as a link, by the full check wherever it is") {
  std::mt19937 random(1);  // NOLINT(cert-msc32-c, cert-msc51-cpp): it must repeat
  for (const int hosts : {4, 7, 8, 64}) {
    const Cluster cluster{.hosts = hosts, .broken_links = {{0, 2}}, .all_pairs = true};
    const auto verdict = simulate(cluster, random).verdict;
    CHECK(verdict.dead.links == cluster.broken_links);
    CHECK(verdict.dead.hosts.empty());
  }
  CHECK(simulate({.hosts = 8, .broken_links = {{0, 7}, {0, 1}}}, random).verdict.dead.links == Pairs{{0, 1}, {0, 7}});
  CHECK(simulate({.hosts = 1024, .all_pairs = true}, random).rounds == 18);
}

TEST_CASE("healthy racks raise no suspicion, and no inquiry blames their hosts or links") {
  for (const std::string layout : {"aaabbb", "aaaaab", "abbbbbbb", "aabbc", "abab", "abcd", "aaaa", "aaaaaaaaabcccc"}) {
    CAPTURE(layout);
    CHECK_FALSE(Racks{layout}.stands_out());
    for (const bool all_pairs : {false, true}) {
      const auto verdict = Racks{layout}.verdict(all_pairs);
      for (const auto& blame : {verdict.slow, verdict.slow_in_domain})
        CHECK((blame.hosts.empty() && blame.links.empty()));
    }
  }
}

TEST_CASE("a host whose NVLink is slow is named wherever it is in its rack") {
  for (const std::string layout : {"aaabbb", "aaaaab", "aaaabbbbcccc", "aaaaaaaaaaaaaaaaaabbbbbbbbbbbbbbbbbb"}) {
    for (int host = 0; layout[host] == 'a'; ++host) {
      CAPTURE(layout);
      CAPTURE(host);
      const Racks racks{.layout = layout, .slow_nvlink = host};
      CHECK(racks.stands_out());
      CHECK(racks.verdict(false).slow_in_domain.hosts == std::vector{host});
      CHECK(racks.verdict(false).slow.hosts.empty());
    }
  }
}

TEST_CASE("a host whose network is slow is named if the ring leaves its rack there, and by the full check anywhere") {
  for (const std::string layout : {"aaabbb", "aabbc", "aaaabbbbc", "aaaabbbbcccc"}) {
    const int hosts = static_cast<int>(layout.size());
    for (int host = 0; host < hosts; ++host) {
      CAPTURE(layout);
      CAPTURE(host);
      const Racks racks{.layout = layout, .slow_network = host};
      const bool at_edge = layout[(host + 1) % hosts] != layout[(host + hosts - 1) % hosts];
      CHECK(racks.stands_out() == at_edge);
      CHECK(racks.verdict(!at_edge).slow.hosts == std::vector{host});
      CHECK(racks.verdict(!at_edge).slow_in_domain.hosts.empty());
    }
  }
}
