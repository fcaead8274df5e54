#pragma once

#include <algorithm>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

namespace gpulaunch {

template <class Range, class Value>
bool has(const Range& range, const Value& value) {
  return std::find(std::begin(range), std::end(range), value) != std::end(range);
}

template <class Value>
void add_once(std::vector<Value>& values, std::type_identity_t<Value> value) {
  if (!has(values, value)) values.push_back(std::move(value));
}

template <class Value>
void append(std::vector<Value>& values, const std::vector<Value>& more) {
  values.insert(values.end(), more.begin(), more.end());
}

// The first element whose member equals the value, or null.
template <class Range, class Member, class Value>
auto* find_by(Range& range, Member member, const Value& value) {
  const auto found = std::find_if(std::begin(range), std::end(range),
                                  [&](const auto& element) { return std::invoke(member, element) == value; });
  return found == std::end(range) ? nullptr : &*found;
}

template <class Range, class Function>
auto collect(const Range& range, Function function) {
  std::vector<std::decay_t<decltype(std::invoke(function, *std::begin(range)))>> results;
  results.reserve(std::size(range));
  for (const auto& element : range) results.push_back(std::invoke(function, element));
  return results;
}

template <class Item>
std::vector<Item> reversed(const std::vector<Item>& items) {
  return {items.rbegin(), items.rend()};
}

}  // namespace gpulaunch
