#include "launcher/watch/pace.hpp"

#include <set>

#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

using Step = PaceMeter::Step;
using Calls = std::deque<TimedCall>;
using profiler::Operation;

// A pace is of at least so many steps, over at least so long.
constexpr std::size_t fewest_steps = 8;
constexpr std::int64_t shortest_window = 4'000'000'000;
constexpr std::size_t fewest_repeats = 3;
// Sizes that have repeated do so again, after an evaluation or a checkpoint.
constexpr std::int64_t longest_interlude = 300'000'000'000;
// Losses and metrics are reduced in some steps only, and are far smaller than gradients.
constexpr std::uint64_t small_call_ratio = 100;
constexpr std::int64_t back_to_back = 2'000'000;
constexpr std::size_t outliers_percent = 15;
// Batches of a few lengths can be alike for a whole window.
constexpr std::size_t remembered_spreads = 30;

std::uint64_t mix(std::initializer_list<std::uint64_t> parts) {
  std::uint64_t hash = 0;
  for (const auto part : parts) hash = ((hash ^ (hash >> 29U)) + part + 1) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 32U);
}

// The same on a rank's peers. The direction of a send or a receive tells a pipeline's ends apart.
std::uint64_t kind_of(const TimedCall& call) {
  return mix({static_cast<std::uint64_t>(call.operation), call.group.size, call.peer_offset > 0 ? 1U : 0U});
}

// A collective has one size on all its ranks, so a size that follows the batch's length favours none of them. A send's
// may, as with an expert that gets more tokens.
std::uint64_t size_of(const TimedCall& call, bool sizes_vary) {
  return sizes_vary && call.operation != Operation::other && !call.is_point_to_point() ? 0 : call.bytes;
}

template <class Value>
Value nth_largest(std::vector<Value> values, std::size_t count) {
  const auto place = values.begin() + static_cast<std::ptrdiff_t>(std::min(count, values.size()) - 1);
  std::ranges::nth_element(values, place, std::greater());
  return *place;
}

// Their places, the latest first.
std::vector<std::size_t> large_calls(const Calls& calls) {
  const auto least = nth_largest(collect(calls, &TimedCall::bytes), fewest_steps) / small_call_ratio;
  std::vector<std::size_t> places;
  for (auto place = calls.size(); place-- > 0;) {
    if (calls[place].bytes >= least) places.push_back(place);
  }
  return places;
}

struct Repetition {
  std::size_t period = 0;
  std::size_t length = 0;
  bool sizes_vary = false;
  bool fills_window = false;
};

// The shortest period that fills a window, as a model's layers repeat within a step too. By Knuth, Morris and Pratt's
// table of borders.
Repetition find_repetition(const Calls& calls, const std::vector<std::size_t>& large, bool sizes_vary) {
  const auto tokens = collect(large, [&](std::size_t place) {
    return mix({kind_of(calls[place]), calls[place].group.id, size_of(calls[place], sizes_vary)});
  });
  std::vector<std::size_t> borders(tokens.size());
  Repetition found;
  for (std::size_t length = 2; length <= tokens.size(); ++length) {
    auto border = borders[length - 2];
    while (border > 0 && tokens[border] != tokens[length - 1]) border = borders[border - 1];
    borders[length - 1] = border += tokens[border] == tokens[length - 1] ? 1 : 0;
    const auto period = length - border;
    if (found.fills_window && period != found.period) break;
    if (length <= fewest_repeats * period) continue;
    const auto span = calls[large.front()].ended - calls[large[length - 1]].ended;
    found = {period, length, sizes_vary, length > fewest_steps * period && span >= shortest_window};
  }
  return found;
}

// Sizes tell a step's calls apart, so they are ignored only where that explains far more calls.
Repetition find_steps(const Calls& calls, const std::vector<std::size_t>& large, bool sizes_may_vary) {
  const auto exact = find_repetition(calls, large, false);
  if (exact.fills_window || !sizes_may_vary) return exact;
  const auto loose = find_repetition(calls, large, true);
  return loose.length > 2 * exact.length ? loose : exact;
}

// From the end of call `before` to that of `last`. Calls overlap, so time in several counts once.
Step measure(const Calls& calls, std::size_t before, std::size_t last) {
  Step step{calls[last].ended, calls[last].ended - calls[before].ended};
  std::vector<TimedCall> own(calls.begin() + static_cast<std::ptrdiff_t>(before) + 1,
                             calls.begin() + static_cast<std::ptrdiff_t>(last) + 1);
  std::ranges::sort(own, {}, &TimedCall::started);
  auto busy_until = calls[before].ended;
  for (const auto& call : own) {
    const auto started = std::min(call.started, step.ended);
    step.work += std::max<std::int64_t>(started - busy_until, 0);
    step.gpu_work += std::max<std::int64_t>(started - std::max(busy_until, call.enqueued), 0);
    busy_until = std::max({busy_until, started, call.ended});
  }
  return step;
}

// A loop over gradients of one size looks like many steps, of which all but one are short and hold no work.
std::vector<Step> join_bursts(const std::vector<Step>& periods) {
  const auto long_one = nth_largest(collect(periods, &Step::duration), fewest_steps);
  std::vector<Step> steps;
  for (const auto& period : periods) {
    if (period.duration >= long_one / 3 || period.work >= back_to_back) {
      steps.push_back(period);
    } else if (!steps.empty()) {
      auto& step = steps.back();
      step = {period.ended, step.duration + period.duration, step.work + period.work, step.gpu_work + period.gpu_work};
    }
  }
  return steps;
}

// Drops the steps before the window. False when they do not fill one.
bool cut_to_window(std::vector<Step>& steps) {
  for (auto count = fewest_steps; count <= steps.size(); ++count) {
    const auto first = steps.end() - static_cast<std::ptrdiff_t>(count);
    if (steps.back().ended - (first->ended - first->duration) < shortest_window) continue;
    steps.erase(steps.begin(), first);
    return true;
  }
  return false;
}

Pace summarise(const std::vector<Step>& steps, std::uint32_t pattern) {
  const auto quantile = [&](std::int64_t Step::* field, std::size_t larger) {
    const auto microseconds = nth_largest(collect(steps, field), larger + 1) / 1000;
    return static_cast<std::uint32_t>(std::clamp<std::int64_t>(microseconds, 0, UINT32_MAX));
  };
  const auto outliers = steps.size() * outliers_percent / 100;
  const auto half = steps.size() / 2;
  return {.steps = static_cast<std::uint32_t>(steps.size()),
          .pattern = pattern,
          .step = quantile(&Step::duration, half),
          .least_work = quantile(&Step::work, steps.size() - 1 - outliers),
          .usual_work = quantile(&Step::work, half),
          .most_work = quantile(&Step::work, outliers),
          .gpu_work = quantile(&Step::gpu_work, half)};
}

}  // namespace

void PaceMeter::add(const NewCalls& fresh) {
  if (fresh.follow_a_gap) {
    calls_.clear();
    steps_before_gap_ = steps_;
  }
  if (fresh.calls.empty()) return;
  calls_.insert(calls_.end(), fresh.calls.begin(), fresh.calls.end());
  while (calls_.size() > most_calls) calls_.pop_front();
  const auto large = large_calls(calls_);
  const auto [period, length, sizes_vary, fills_window] =
      find_steps(calls_, large, calls_.back().ended >= sizes_repeat_until_);
  pace_ = {};
  groups_.clear();
  if (period == 0) return;

  // A sum, since ranks see a step from different calls on.
  std::uint64_t pattern = 0;
  for (std::size_t place = 0; place < period; ++place)
    pattern += mix({kind_of(calls_[large[place]]), size_of(calls_[large[place]], sizes_vary)});
  std::set<std::uint64_t> transfers;
  for (auto place = large[fewest_repeats * period]; place < calls_.size(); ++place) {
    const auto& call = calls_[place];
    if (call.is_point_to_point() && transfers.insert(kind_of(call)).second) pattern += kind_of(call);
    if (call.operation >= Operation::all_reduce && call.operation <= Operation::reduce_scatter)
      add_once(groups_, call.group);
  }
  if (pattern_ != static_cast<std::uint32_t>(pattern)) steps_before_gap_.clear();
  pattern_ = static_cast<std::uint32_t>(pattern);

  std::vector<Step> periods;
  for (auto start = (length - 1) / period * period; start > 0; start -= period)
    periods.push_back(measure(calls_, large[start], large[start - period]));
  steps_ = steps_before_gap_;
  append(steps_, join_bursts(periods));
  if (!cut_to_window(steps_)) return;
  pace_ = summarise(steps_, pattern_);
  spreads_.push_back(pace_.most_work - pace_.least_work);
  if (spreads_.size() > remembered_spreads) spreads_.pop_front();
  pace_.spread = std::ranges::max(spreads_);
  // With more calls, the sizes may yet turn out to repeat, in a longer step.
  if (sizes_vary) return;
  sizes_repeat_until_ = steps_.back().ended + longest_interlude;
  const auto window = steps_.back().ended - steps_.front().ended + steps_.front().duration;
  while (calls_.front().ended < steps_.back().ended - 2 * window) calls_.pop_front();
}

}  // namespace gpulaunch
