#include "launcher/diagnosis/observations.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/diagnosis/ranks.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t most_places = 3;
// A notice goes to every node.
constexpr std::size_t most_listed_ranks = 64;

std::vector<int> first_ranks(std::vector<int> ranks) {
  ranks.resize(std::min(ranks.size(), most_listed_ranks));
  return ranks;
}

std::string describe_cpu(const RankSummary& rank) {
  constexpr int worth_saying_permille = 20;
  auto words = text("it uses {}% of a CPU", rank.cpu_percent);
  if (rank.cpu_wait_permille >= worth_saying_permille)
    words += text(", and waits for one {}% of the time", rank.cpu_wait_permille / 10);
  return words;
}

// Empty when nothing is known.
std::string describe_whereabouts(const RankEvidence& rank) {
  if (rank.state == RankState::finished) return "exited with status 0";
  if (rank.state == RankState::stopped) return "stopped by a signal or a debugger";
  if (rank.state == RankState::in_kernel) return "blocked in the kernel";
  return rank.place.empty() ? "" : "at " + rank.place;
}

}  // namespace

std::string describe_interval(double seconds) {
  if (seconds < 0.01) return text("{:.1f} ms", seconds * 1000);
  return seconds < 1 ? text("{:.0f} ms", seconds * 1000) : text("{:.1f} s", seconds);
}

message::Notice describe_slow_rank(const RankSummary& rank, const std::vector<int>& ranks, const std::string& host,
                                   const Lateness& lateness, const message::Surroundings& surroundings) {
  const auto [late_on, where] = rank.has_graphs != 0 ? std::pair("unknown", "in a CUDA graph, or in launching it")
                                : lateness.is_on_gpu ? std::pair("gpu", "on the GPU")
                                                     : std::pair("host", "on the host");
  auto beside = surroundings.readings;
  beside.push_back(describe_cpu(rank));
  const std::vector others(ranks.begin() + 1, ranks.end());
  return {
      .words = text("rank {} on {}{} is slow: it costs each {} step {} ({:.0f}%), and is late {}. Beside that: {}{}",
                    rank.rank, host, surroundings.gpu.empty() ? "" : text(" ({})", surroundings.gpu),
                    describe_interval(lateness.step_seconds), describe_interval(lateness.seconds),
                    100 * lateness.seconds / std::max(lateness.step_seconds, 1e-6), where, join(beside, "; "),
                    others.empty() ? "" : ". Also slow: " + name_ranks(others)),
      .id = "watch.slow_rank",
      .ranks = first_ranks(ranks),
      .host = host,
      .seconds = lateness.seconds,
      .late_on = late_on};
}

message::Notice describe_recovery(const std::vector<int>& ranks, const std::string& host) {
  return {.words = text("{} {} recovered", name_with_host(ranks, host), ranks.size() > 1 ? "have" : "has"),
          .is_warning = false,
          .id = "watch.recovered",
          .ranks = first_ranks(ranks),
          .host = host};
}

std::string describe_awaited(const LongWait& wait, const std::string& host, const std::vector<RankEvidence>& seen) {
  if (wait.awaited.empty()) return "; no rank is missing there";
  std::map<std::string, std::vector<int>> by_place;
  for (const auto& alike : seen) {
    for (const int rank : alike.ranks) {
      if (std::ranges::binary_search(wait.awaited, rank)) by_place[describe_whereabouts(alike)].push_back(rank);
    }
  }
  by_place.erase("");
  const auto places = collect(by_place, [&](const auto& place) {
    return wait.awaited.size() == 1 ? place.first : text("{} {}", name_ranks(place.second), place.first);
  });
  return text(" for {}{}{}", name_with_host(wait.awaited, host), places.empty() ? "" : ": ",
              abbreviate(places, most_places));
}

message::Notice describe_long_wait(const LongWait& wait, const std::string& host,
                                   const std::vector<RankEvidence>& seen) {
  return {.words = text("{} {} waited {} in {}{}{}", name_ranks(wait.waiting), wait.waiting.size() > 1 ? "have" : "has",
                        describe_age(wait.seconds), wait.call, wait.calls_differ ? " and other calls" : "",
                        describe_awaited(wait, host, seen)),
          .is_warning = false,
          .id = "watch.long_wait",
          .ranks = first_ranks(wait.awaited),
          .host = host,
          .seconds = static_cast<double>(wait.seconds)};
}

std::string describe_hopeless_wait(const LongWait& wait) {
  return text("{} waited {} in {}, and {} had exited", name_ranks(wait.waiting), describe_age(wait.seconds), wait.call,
              name_ranks(wait.awaited));
}

}  // namespace gpulaunch
