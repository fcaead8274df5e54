#include "launcher/store/store.hpp"

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "launcher/base/text.hpp"

namespace gpulaunch::store {
namespace {

constexpr std::uint8_t ready = 0;
constexpr std::uint8_t not_ready = 1;
constexpr std::uint8_t wait_cancelled = 1;
// About what a container spends on an entry, so that empty values count towards the capacity too.
constexpr std::size_t entry_overhead = 64;
constexpr std::size_t most_awaited_keys = 4;
constexpr std::size_t most_neighbours = 64;
constexpr std::size_t longest_shown_key = 200;

// As lenient as PyTorch's server, which reads a counter with std::stoll.
std::optional<std::int64_t> read_counter(const std::string& value) {
  char* end = nullptr;
  errno = 0;
  const auto number = std::strtoll(value.c_str(), &end, 10);
  return end == value.c_str() || errno != 0 ? std::nullopt : std::optional<std::int64_t>(number);
}

}  // namespace

template <class Integer>
void Store::reply_integer(ClientId client, Integer value) {
  reply_(client, {reinterpret_cast<const char*>(&value), sizeof value});
}

void Store::reply_string(ClientId client, std::string_view value) {
  reply_integer<std::uint64_t>(client, value.size());
  reply_(client, value);
}

std::optional<std::string> Store::apply(ClientId client, const Request& request) {
  const bool writes =
      !request.values.empty() || request.operation == Operation::add || request.operation == Operation::barrier;
  if (writes && stored_ > capacity_) return text("the store is full ({} MiB)", capacity_ >> 20U);
  const auto key = request.keys.empty() ? std::string_view() : request.keys.front();
  switch (request.operation) {
    case Operation::validate:
      break;
    case Operation::ping:
      reply_integer(client, static_cast<std::uint32_t>(request.number));
      break;
    case Operation::set:
    case Operation::multi_set:
      for (std::size_t i = 0; i < request.keys.size(); ++i) set(request.keys[i], request.values[i]);
      break;
    case Operation::compare_set:
      compare_set(client, request);
      break;
    case Operation::append:
      slot(key) += request.values.front();
      stored_ += request.values.front().size();
      wake(key);
      break;
    case Operation::get:
    case Operation::multi_get:
      return multi_get(client, request);
    case Operation::add:
    case Operation::barrier:
      return count_up(client, request);
    case Operation::check:
      reply_integer(client,
                    std::ranges::all_of(request.keys, [this](auto k) { return is_present(k); }) ? ready : not_ready);
      break;
    case Operation::wait:
      wait(client, request);
      break;
    case Operation::cancel_wait:
      give_up(client);
      break;
    case Operation::delete_key:
      reply_integer<std::int64_t>(client, erase(key) ? 1 : 0);
      break;
    case Operation::count_keys:
      reply_integer(client, std::ssize(values_));
      break;
    case Operation::list_keys:
      reply_integer(client, std::ssize(values_));
      for (const auto& entry : values_) reply_string(client, entry.first);
      break;
    case Operation::queue_push:
      queues_[std::string(key)].emplace_back(request.values.front());
      stored_ += key.size() + request.values.front().size() + entry_overhead;
      wake(key, std::nullopt, 1);
      break;
    case Operation::queue_pop:
      pop(client, key);
      break;
    case Operation::queue_length: {
      const auto queue = queues_.find(key);
      reply_integer<std::int64_t>(client, queue == queues_.end() ? 0 : std::ssize(queue->second));
    }
  }
  return std::nullopt;
}

bool Store::is_present(std::string_view key) const { return values_.contains(key) || queues_.contains(key); }

std::string_view Store::value_at(std::string_view key) const {
  const auto found = values_.find(key);
  return found == values_.end() ? std::string_view() : found->second;
}

std::string& Store::slot(std::string_view key) {
  if (const auto found = values_.find(key); found != values_.end()) return found->second;
  stored_ += key.size() + entry_overhead;
  return values_[std::string(key)];
}

void Store::set(std::string_view key, std::string_view value) {
  auto& held = slot(key);
  stored_ = stored_ - held.size() + value.size();
  held = std::string(value);
  wake(key);
}

std::optional<std::int64_t> Store::add(std::string_view key, std::int64_t amount) {
  const auto found = values_.find(key);
  const auto before = found == values_.end() ? 0 : read_counter(found->second);
  if (!before) return std::nullopt;
  const auto sum = static_cast<std::int64_t>(static_cast<std::uint64_t>(*before) + static_cast<std::uint64_t>(amount));
  set(key, std::to_string(sum));
  return sum;
}

std::optional<std::string> Store::count_up(ClientId client, const Request& request) {
  const bool barrier = request.operation == Operation::barrier;
  const auto key = request.keys.front();
  const auto sum = add(key, barrier ? 1 : request.number);
  if (!sum) return text("it added to '{}', which holds no number", key.substr(0, 200));
  if (barrier) {
    forget(client);
    enlist(client, key, request.number);
    wake(key, sum);
  } else {
    reply_integer(client, *sum);
  }
  return std::nullopt;
}

void Store::compare_set(ClientId client, const Request& request) {
  const auto key = request.keys.front();
  const auto expected = request.values.front();
  if (value_at(key) == expected) set(key, request.values.back());
  // For a key that stays absent, PyTorch answers with the expected value.
  reply_string(client, values_.contains(key) ? value_at(key) : expected);
}

bool Store::erase(std::string_view key) {
  const auto found = values_.find(key);
  if (found == values_.end()) return false;
  stored_ -= key.size() + found->second.size() + entry_overhead;
  values_.erase(found);
  return true;
}

void Store::pop(ClientId client, std::string_view key) {
  const auto found = queues_.find(key);
  reply_integer<std::int64_t>(client, found == queues_.end() ? 0 : std::ssize(found->second));
  if (found == queues_.end()) return;
  auto& queue = found->second;
  reply_string(client, queue.front());
  stored_ -= key.size() + queue.front().size() + entry_overhead;
  queue.pop_front();
  if (queue.empty()) queues_.erase(found);
}

std::optional<std::string> Store::multi_get(ClientId client, const Request& request) {
  std::size_t size = 0;
  for (const auto key : request.keys) size += value_at(key).size();
  if (size > max_message_size) return text("it asked for more than {} MiB at once", max_message_size >> 20U);
  for (const auto key : request.keys) reply_string(client, value_at(key));
  return std::nullopt;
}

void Store::wait(ClientId client, const Request& request) {
  forget(client);
  for (const auto key : request.keys) {
    if (!is_present(key)) enlist(client, key, std::nullopt);
  }
  if (!awaited_.contains(client)) reply_integer(client, ready);
}

void Store::enlist(ClientId client, std::string_view key, std::optional<std::int64_t> barrier_size) {
  auto& keys = awaited_[client];
  if (!keys.contains(key)) keys.emplace(key, waiters_[std::string(key)].emplace(barrier_size, client));
}

// Releases up to `most` of the key's plain waits, and the barriers that `count` fills.
void Store::wake(std::string_view key, std::optional<std::int64_t> count, std::size_t most) {
  const auto found = waiters_.find(key);
  if (found == waiters_.end()) return;
  auto& waiters = found->second;
  for (; most > 0 && !waiters.empty() && waiters.begin()->first <= count; --most) {
    const auto client = waiters.begin()->second;
    waiters.erase(waiters.begin());
    auto& keys = awaited_.at(client);
    keys.erase(keys.find(key));
    if (keys.empty()) {
      awaited_.erase(client);
      reply_integer(client, ready);
    }
  }
  if (waiters.empty()) waiters_.erase(found);
}

void Store::give_up(ClientId client) {
  if (const auto waiting = awaited_.find(client); waiting != awaited_.end() && !waiting->second.empty())
    given_up_on_ = waiting->second.begin()->first;
  forget(client);
  reply_integer(client, wait_cancelled);
}

std::vector<AwaitedKey> Store::awaited_keys() const {
  std::vector<AwaitedKey> keys;
  if (!given_up_on_.empty() && !is_present(given_up_on_) && !waiters_.contains(given_up_on_))
    keys.push_back({given_up_on_});
  for (const auto& [key, waiters] : waiters_) {
    if (keys.size() < most_awaited_keys && !is_present(key)) keys.push_back({key, static_cast<int>(waiters.size())});
  }
  for (auto& [key, waiting, set_beside] : keys) {
    // Ranks end their keys in their numbers.
    const auto stem = key.substr(0, key.find_last_not_of("0123456789") + 1);
    for (const auto& entry : values_) {
      if (stem.size() < key.size() && set_beside.size() < most_neighbours && entry.first.starts_with(stem) &&
          parse_integer(std::string_view(entry.first).substr(stem.size())))
        set_beside.push_back(entry.first.substr(stem.size(), longest_shown_key));
    }
    std::ranges::sort(set_beside, natural_less);
    key.resize(std::min(key.size(), longest_shown_key));
  }
  return keys;
}

void Store::forget(ClientId client) {
  const auto waiting = awaited_.extract(client);
  if (waiting.empty()) return;
  for (const auto& [key, entry] : waiting.mapped()) {
    const auto waiters = waiters_.find(key);
    waiters->second.erase(entry);
    if (waiters->second.empty()) waiters_.erase(waiters);
  }
}

}  // namespace gpulaunch::store
