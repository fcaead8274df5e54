#pragma once

#include <algorithm>
#include <functional>
#include <future>
#include <thread>
#include <type_traits>
#include <vector>

namespace gpulaunch {

// Calls `function` with each number below `size`, on several cores when there is enough to do. For work on each node of
// a large job.
template <class Function>
void count_in_parallel(std::size_t size, Function function) {
  constexpr std::size_t least_share = 128;
  constexpr unsigned most_threads = 16;
  const auto threads = size < 2 * least_share ? 1 : std::clamp(std::thread::hardware_concurrency(), 1U, most_threads);
  const auto share = std::max(least_share, (size + threads - 1) / threads);
  const auto work = [&](std::size_t first) {
    for (auto place = first; place < std::min(first + share, size); ++place) function(place);
  };
  std::vector<std::future<void>> others;
  // Where no thread can be made, a share is deferred to this one.
  for (auto first = share; first < size; first += share)
    others.push_back(std::async(std::launch::async | std::launch::deferred, work, first));
  work(0);
  for (auto& other : others) other.get();
}

// Like collect.
template <class Range, class Function>
auto collect_in_parallel(const Range& range, Function function) {
  std::vector<std::decay_t<decltype(std::invoke(function, range[0]))>> results(std::size(range));
  count_in_parallel(results.size(), [&](std::size_t place) { results[place] = std::invoke(function, range[place]); });
  return results;
}

}  // namespace gpulaunch
