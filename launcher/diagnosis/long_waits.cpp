#include "launcher/diagnosis/long_waits.hpp"

#include <set>

#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

// The groups in which ranks wait, each with one of those ranks.
struct WaitedGroups {
  std::map<std::uint32_t, const RankSummary*> by_id;
  const RankSummary* for_everyone = nullptr;
  const RankSummary* for_anyone = nullptr;  // its group is not known

  void add(const RankSummary& rank, int world_size) {
    const auto [id, size] = rank.awaited_group;
    if (id == 0) for_anyone = &rank;
    if (id != 0) by_id.try_emplace(id, &rank);
    if (std::cmp_equal(size, world_size)) for_everyone = &rank;
  }

  [[nodiscard]] const RankSummary* surely_waiting_for(const RankSummary& rank) const {
    for (const auto group : rank.groups) {
      if (const auto found = by_id.find(group.id); found != by_id.end()) return found->second;
    }
    return for_everyone;
  }
};

}  // namespace

std::string describe_awaited_call(const RankSummary& rank) {
  if (!rank.waits()) return "";
  const std::string name(rank.awaited_name.begin(), std::ranges::find(rank.awaited_name, '\0'));
  return printable(rank.awaited_number == 0 ? name : text("{} number {}", name, rank.awaited_number));
}

RankView view_of(const RankSummary& rank) {
  constexpr std::array states{"running", "waiting", "waiting", "finished", "failed"};
  RankView view{.rank = rank.rank,
                .pid = rank.pid,
                .state = states.at(static_cast<std::size_t>(rank.doing)),
                .source = rank.source,
                .memory_bytes = rank.memory_bytes,
                .collectives = rank.collectives,
                .idle_seconds = static_cast<double>(rank.still_seconds),
                .waits_in = describe_awaited_call(rank)};
  if (rank.pace.steps > 0) view.step_seconds = rank.pace.step / 1e6;
  return view;
}

std::optional<LongWait> find_long_wait(Summaries ranks, int world_size) {
  LongWait wait;
  WaitedGroups groups;
  const RankSummary* longest = nullptr;
  for (const auto* rank : ranks) {
    if (rank->waits() && (longest == nullptr || rank->still_seconds > longest->still_seconds)) longest = rank;
  }
  if (longest == nullptr || longest->still_seconds < long_wait_seconds) return std::nullopt;
  wait.seconds = longest->still_seconds;
  // One that began just now is only in a slow step of its own.
  const auto is_held = [](const RankSummary& rank) {
    return rank.waits() && rank.still_seconds >= long_wait_seconds / 2;
  };
  for (const auto* rank : ranks) {
    if (!is_held(*rank)) continue;
    wait.waiting.push_back(rank->rank);
    groups.add(*rank, world_size);
    wait.calls_differ = wait.calls_differ || rank->awaited_name != longest->awaited_name;
  }

  const RankSummary* nearest = nullptr;
  bool misses_a_rank = false;
  bool all_wait = std::ssize(ranks) == world_size;
  for (const auto* rank : ranks) {
    // One source alone could have missed the end of a last call, while the rank saves.
    const bool is_stuck = rank->doing == Doing::in_collective && rank->wait_has_two_witnesses != 0 &&
                          rank->still_seconds >= long_wait_seconds;
    all_wait = all_wait && (is_stuck || rank->doing == Doing::finished);
    if (is_held(*rank)) continue;
    const auto* waiter = groups.surely_waiting_for(*rank);
    misses_a_rank = misses_a_rank || (waiter != nullptr && rank->doing == Doing::finished);
    if (waiter == nullptr) waiter = groups.for_anyone;
    if (waiter == nullptr) continue;
    wait.awaited.push_back(rank->rank);
    if (nearest == nullptr) nearest = waiter;
  }
  wait.call = describe_awaited_call(nearest != nullptr ? *nearest : *longest);
  wait.is_hopeless = all_wait && misses_a_rank;
  std::ranges::sort(wait.waiting);
  std::ranges::sort(wait.awaited);
  return wait;
}

}  // namespace gpulaunch
