#include "launcher/report/rank_table.hpp"

#include <map>

#include "launcher/base/ranges.hpp"
#include "launcher/diagnosis/observations.hpp"
#include "launcher/diagnosis/ranks.hpp"

namespace gpulaunch {

Rows rank_rows(std::vector<RankView> ranks, std::size_t most) {
  if (ranks.size() > most) {
    std::map<std::string, int> in_state;
    for (const auto& rank : ranks) ++in_state[rank.state];
    std::ranges::stable_sort(ranks, {}, [&](const RankView& rank) {
      return std::pair(in_state[rank.state], -rank.late_seconds.value_or(0));
    });
    ranks.resize(most);
  }
  Rows rows{{"Rank", "Pid", "Memory", "Collectives", "Last moved", "Step", "Late by", "State"}};
  const auto interval = [](const std::optional<double>& seconds) { return seconds ? describe_interval(*seconds) : ""; };
  for (const auto& rank : ranks) {
    const bool is_counted = rank.source != WatchSource::none;
    rows.push_back({std::to_string(rank.rank), rank.pid > 0 ? std::to_string(rank.pid) : "",
                    rank.memory_bytes > 0 ? describe_bytes(static_cast<double>(rank.memory_bytes)) : "",
                    is_counted ? std::to_string(rank.collectives) : "",
                    rank.collectives > 0 ? describe_age(rank.idle_seconds) + " ago" : "", interval(rank.step_seconds),
                    interval(rank.late_seconds), rank.waits_in.empty() ? rank.state : "waiting in " + rank.waits_in});
  }
  return rows;
}

std::string describe_sources(const std::vector<RankView>& ranks) {
  constexpr std::array names{"nothing but /proc", "the Python hook", "the NCCL profiler"};
  std::map<WatchSource, std::vector<int>, std::greater<>> by_source;
  for (const auto& rank : ranks) by_source[rank.source].push_back(rank.rank);
  return join(collect(by_source,
                      [&](const auto& entry) {
                        const std::string name = names.at(static_cast<std::size_t>(entry.first));
                        return by_source.size() == 1 ? name : text("{} ({})", name, name_ranks(entry.second));
                      }),
              "; ");
}

}  // namespace gpulaunch
