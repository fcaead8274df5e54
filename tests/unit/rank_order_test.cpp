#include "launcher/server/rank_order.hpp"

#include <doctest/doctest.h>

#include <random>
#include <set>

#include "launcher/base/ranges.hpp"
#include "launcher/placement/switches.hpp"

using namespace gpulaunch;

namespace {

// A node for each letter, which names its rack.
std::vector<RankCandidate> nodes_in(const std::string& racks) {
  return collect(racks, [](char rack) { return RankCandidate{.location = {.nvlink_domain = std::string(1, rack)}}; });
}

std::string racks_of(const std::vector<std::size_t>& order, const std::vector<RankCandidate>& nodes) {
  return join(collect(order, [&](std::size_t place) { return nodes[place].location.nvlink_domain; }), "");
}

// The nodes of `before` that are not lost, with their ranks, and then the spares.
std::pair<std::vector<RankCandidate>, RankRules> after_losing(const std::string& before, const std::set<int>& lost,
                                                              const std::string& spares, int segment = 1) {
  auto nodes = nodes_in(before);
  const RankRules rules{static_cast<int>(nodes.size()), segment, true, collect(nodes, &RankCandidate::location)};
  for (int rank = 0; auto& node : nodes) node.last_rank = rank++;
  std::erase_if(nodes, [&](const RankCandidate& node) { return lost.contains(node.last_rank.value_or(0)); });
  append(nodes, nodes_in(spares));
  return {nodes, rules};
}

using Ranked = std::vector<std::size_t>;

}  // namespace

TEST_CASE("however racks are shuffled, the ring crosses into each rack and each row of them once") {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<RankCandidate> nodes(1 + random() % 300);
    for (auto& node : nodes) {
      const auto rack = random() % 12;
      node.location.switches = {"core", text("row{}", rack % 3)};
      // Every row has a leaf0, and they are different switches.
      if (trial % 2 == 0) node.location.switches.push_back(text("leaf{}", rack / 3));
      if (trial % 2 == 1) node.location.nvlink_domain = std::to_string(rack);
    }
    const auto order = order_ranks(nodes, {.room = static_cast<int>(nodes.size())});
    REQUIRE(std::set(order.begin(), order.end()).size() == nodes.size());
    CHECK(order.front() == 0);
    const auto enters_each_once = [&](const auto& name_of_group) {
      auto names = collect(order, [&](std::size_t place) { return name_of_group(nodes[place].location); });
      const auto groups = std::set(names.begin(), names.end()).size();
      return std::cmp_equal(std::unique(names.begin(), names.end()) - names.begin(), groups);
    };
    CHECK(enters_each_once([](const Location& location) { return location.domain(); }));
    CHECK(enters_each_once([](const Location& location) { return location.switches[1]; }));
  }
}

TEST_CASE("the sort is stable, and leaves alone what it cannot place or must not move") {
  CHECK(order_ranks(nodes_in("babab"), {.room = 5}) == Ranked{0, 2, 4, 1, 3});
  CHECK(order_ranks(nodes_in("zzaa"), {.room = 4}) == Ranked{0, 1, 2, 3});
  CHECK(order_ranks(std::vector<RankCandidate>(3), {.room = 3}) == Ranked{0, 1, 2});
  auto nodes = nodes_in("ababab");
  nodes[1].fixed_rank = 1;
  nodes[0].fixed_rank = 5;
  const auto order = order_ranks(nodes, {.room = 6});
  CHECK((order[1] == 1 && order[5] == 0));
}

TEST_CASE("an NVLink domain stays whole across switches") {
  auto nodes = nodes_in("abab");
  for (std::size_t place = 0; place < nodes.size(); ++place) nodes[place].location.switches = {place < 2 ? "s" : "t"};
  CHECK(racks_of(order_ranks(nodes, {.room = 4}), nodes) == "aabb");
}

TEST_CASE("a job with spares uses the fewest racks, and leaves spares in each") {
  auto nodes = nodes_in("cababab");
  CHECK(racks_of(order_ranks(nodes, {.room = 4}), nodes) == "aabb");
  nodes.front().hosts_server = true;
  CHECK(racks_of(order_ranks(nodes, {.room = 4}), nodes) == "caaa");
}

TEST_CASE("a lost rank goes to a spare of its own rack, and the others stay") {
  const auto [nodes, rules] = after_losing("aabbcc", {1, 4}, "dc");
  CHECK(racks_of(order_ranks(nodes, rules), nodes) == "adbbcc");
  const auto [both, same_rules] = after_losing("aabbcc", {0, 3}, "cba");
  CHECK(order_ranks(both, same_rules) == Ranked{6, 0, 1, 5, 2, 3});
}

TEST_CASE("a job that grows is sorted anew") {
  auto [nodes, rules] = after_losing("aabb", {}, "a");
  rules.room = 5;
  CHECK(racks_of(order_ranks(nodes, rules), nodes) == "aaabb");
}

TEST_CASE("segments are whole") {
  const auto first = nodes_in("abcabaabb");
  CHECK(racks_of(order_ranks(first, {.room = 9, .segment = 3}), first) == "aaabbb");
  const auto [mended, rules] = after_losing("aabb", {1}, "cca", 2);
  CHECK(racks_of(order_ranks(mended, rules), mended) == "aabb");
  const auto [replaced, same_rules] = after_losing("aabb", {1}, "cdc", 2);
  CHECK(racks_of(order_ranks(replaced, same_rules), replaced) == "ccbb");
}

TEST_CASE("nodes are expendable as far as any of them may go") {
  const auto expendable = [](const std::vector<int>& sizes, int segment, int needed) {
    SegmentCount count(segment);
    for (int domain = 0; const int size : sizes) count.add(std::to_string(domain++), size);
    return count.expendable(needed);
  };
  CHECK(expendable({3, 4}, 1, 5) == 2);
  CHECK(expendable({5, 5}, 4, 8) == 1);
  CHECK(expendable({4, 7}, 4, 8) == 0);
  CHECK(expendable({4, 4, 4}, 4, 8) == 1);
  CHECK(expendable({3, 3}, 4, 4) == 0);
}

TEST_CASE("Slurm's address ends in the node, whose name may have dots") {
  const auto read = [](const std::string& address, const std::string& pattern) {
    return slurm_switches({{"SLURM_TOPOLOGY_ADDR", address}, {"SLURM_TOPOLOGY_ADDR_PATTERN", pattern}});
  };
  CHECK(read("core.leaf1.n1.example.org", "switch.switch.node") == Strings{"core", "leaf1"});
  CHECK(read("block7.n1", "block.node") == Strings{"block7"});
  CHECK(read("n1.example.org", "node").empty());
  CHECK(slurm_switches({}).empty());
}
