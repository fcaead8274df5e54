#include "launcher/diagnosis/slow_ranks.hpp"

#include <cmath>

#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

// Of a step. A rank that is 10% slower costs 9%.
constexpr double slow_share = 0.06;
constexpr double recovered_share = 0.03;
// Below this, a sleep's or a scheduler's own jitter decides.
constexpr double least_seconds = 0.001;
// Ranks on one GPU take turns, and those that wait for the last use theirs up. A healthy rank can so be late by a round
// of turns for each of the others.
constexpr double gpu_turn_seconds = 0.0027;
// Where work varies, as with uneven batches, a few steps can fall one way by chance. Lateness beyond that variation
// needs fewer.
constexpr double steps_against_chance = 30;
constexpr double starved_proof_seconds = 30;
constexpr double calm_cpu_wait = 0.02;
constexpr auto relapse_time = 15s;
constexpr auto recovery_time = 2s;

using Group = std::vector<const RankSummary*>;

double seconds_of(double microseconds) { return microseconds / 1e6; }

bool is_stepping(const RankSummary& rank) {
  return rank.pace.steps > 0 && !rank.has_ended() && rank.still_seconds <= 2 + 2 * seconds_of(rank.pace.step);
}

// The lower one, so that of two ranks each is held against the quicker.
template <class Value>
double median_of(const Group& group, Value value_of) {
  auto values = collect(group, value_of);
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

struct Peers {
  explicit Peers(const Group& group)
      : step(median_of(group, [](auto* rank) { return rank->pace.step; })),
        usual_work(median_of(group, [](auto* rank) { return rank->pace.usual_work; })),
        most_work(median_of(group, [](auto* rank) { return rank->pace.most_work; })),
        gpu_work(median_of(group, [](auto* rank) { return rank->pace.gpu_work; })),
        spread(median_of(group, [](auto* rank) { return rank->pace.spread; })),
        cpu_wait(median_of(group, [](auto* rank) { return rank->cpu_wait_permille; }) / 1000) {}

  double step, usual_work, most_work, gpu_work, spread, cpu_wait;
};

bool are_comparable(const Group& group, std::uint32_t size) {
  const auto& first = group.front()->pace;
  return group.size() == size && size > 1 && std::ranges::all_of(group, [&](const RankSummary* rank) {
           return rank->pace.pattern == first.pattern &&
                  std::abs(1.0 * rank->pace.step - first.step) < first.step / 4.0;
         });
}

Lateness compare(const RankSummary& rank, const Peers& peers) {
  const auto& pace = rank.pace;
  const double late = std::max(pace.usual_work - peers.usual_work, 0.0);
  Lateness lateness{seconds_of(late), seconds_of(pace.step), pace.gpu_work - peers.gpu_work > late / 2};
  const double jitter = std::max(least_seconds, gpu_turn_seconds * rank.gpu_rivals * rank.gpu_rivals);
  const double enough = std::max(slow_share * pace.step, jitter * 1e6);
  const double lead = pace.least_work - peers.most_work;
  // While the others only wait, rank 0 saves, evaluates or serves them.
  const bool works_alone = rank.rank == 0 && peers.usual_work < pace.usual_work / 10.0;
  if (late < enough || lead <= 0 || works_alone) return lateness;

  // On busy cores someone is always last. That is a fault only where the others have processors to spare.
  const double starved = std::max(rank.cpu_wait_permille / 1000.0 - peers.cpu_wait, 0.0) * pace.step;
  if (late - starved < enough) {
    if (peers.cpu_wait < calm_cpu_wait) lateness.proof_seconds = starved_proof_seconds;
    return lateness;
  }
  const double spread = std::max(1.0 * pace.most_work - pace.least_work, peers.spread);
  const double steps = steps_against_chance * std::min(std::pow(spread / late, 2), 1.0);
  lateness.proof_seconds = std::max(steps - pace.steps, 0.0) * lateness.step_seconds;
  return lateness;
}

}  // namespace

std::unordered_map<int, Lateness> compare_ranks(Summaries ranks) {
  std::unordered_map<std::uint64_t, Group> groups;
  for (const auto* rank : ranks) {
    for (const auto [id, size] : std::span(rank->groups).first(is_stepping(*rank) ? rank->step_groups : 0))
      groups[std::uint64_t{id} << 32U | size].push_back(rank);
  }

  struct Standing {
    Lateness worst;
    bool is_level_somewhere = false;
    bool is_among_few = false;
  };
  std::unordered_map<int, Standing> standings(ranks.size());
  for (const auto& [key, group] : groups) {
    if (!are_comparable(group, static_cast<std::uint32_t>(key))) continue;
    const Peers peers(group);
    const auto all = collect(group, [&](const RankSummary* rank) { return compare(*rank, peers); });
    const auto late = std::ranges::count_if(all, [](const Lateness& one) { return one.proof_seconds.has_value(); });
    for (std::size_t place = 0; place < group.size(); ++place) {
      auto& [worst, is_level_somewhere, is_among_few] = standings[group[place]->rank];
      const auto& here = all[place];
      const auto weight = [](const Lateness& one) { return std::pair(one.proof_seconds.has_value(), one.seconds); };
      if (weight(here) >= weight(worst)) worst = here;
      is_level_somewhere = is_level_somewhere || !here.proof_seconds;
      is_among_few = is_among_few || (here.proof_seconds && 4 * late <= std::ssize(group));
    }
  }

  std::unordered_map<int, Lateness> lateness(standings.size());
  for (auto& [rank, standing] : standings) {
    // A subgroup that is late as a whole may have more to do than the others. One of many is a slow host.
    if (standing.is_level_somewhere && !standing.is_among_few) standing.worst.proof_seconds.reset();
    lateness.emplace(rank, standing.worst);
  }
  return lateness;
}

SlowRanks::Changes SlowRanks::judge(Summaries ranks, Instant now) {
  lateness_ = compare_ranks(ranks);
  for (const auto& [rank, lateness] : lateness_) {
    if (lateness.proof_seconds) records_.try_emplace(rank);
  }
  Changes changes;
  for (auto& [rank, record] : records_) {
    const auto* lateness = lateness_of(rank);
    const bool differs =
        lateness != nullptr && (record.is_slow ? lateness->seconds < recovered_share * lateness->step_seconds
                                               : lateness->proof_seconds.has_value());
    record.differs_since = differs ? std::min(record.differs_since, now) : never;
    if (!differs) continue;
    // One that comes and goes is named ever more rarely.
    const auto relapse = relapse_time * ((1U << std::min(record.times_named, 10)) - 1);
    const auto needed = record.is_slow ? recovery_time : from_seconds(lateness->proof_seconds.value_or(0)) + relapse;
    if (now - record.differs_since < needed) continue;
    record = {never, record.times_named + (record.is_slow ? 0 : 1), !record.is_slow};
    (record.is_slow ? changes.slowed : changes.recovered).push_back(rank);
  }
  return changes;
}

bool SlowRanks::is_slow(int rank) const {
  const auto found = records_.find(rank);
  return found != records_.end() && found->second.is_slow;
}

const Lateness* SlowRanks::lateness_of(int rank) const {
  const auto found = lateness_.find(rank);
  return found == lateness_.end() ? nullptr : &found->second;
}

}  // namespace gpulaunch
