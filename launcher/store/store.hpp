#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>

#include "launcher/model/evidence.hpp"
#include "launcher/store/request.hpp"

namespace gpulaunch::store {

using ClientId = std::uint64_t;

inline constexpr std::size_t max_stored_size = std::size_t{4} << 30U;

// The keys, queues and waiting clients of one attempt's TCPStore. No I/O: replies go to a callback.
class Store {
 public:
  using Reply = std::function<void(ClientId, std::string_view)>;
  explicit Store(Reply reply, std::size_t capacity = max_stored_size) : reply_(std::move(reply)), capacity_(capacity) {}

  // The protocol has no error reply. A refusal returns its reason, and the connection must be closed.
  std::optional<std::string> apply(ClientId client, const Request& request);
  // Drops the client's pending wait.
  void forget(ClientId client);
  // A few absent keys that clients last gave up on, or wait for.
  [[nodiscard]] std::vector<AwaitedKey> awaited_keys() const;

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };
  template <class Value>
  using ByKey = std::unordered_map<std::string, Value, Hash, std::equal_to<>>;

  // The waiters of one key by barrier size, and then by arrival. A plain wait has no size, and sorts first.
  using Waiters = std::multimap<std::optional<std::int64_t>, ClientId>;

  [[nodiscard]] bool is_present(std::string_view key) const;
  [[nodiscard]] std::string_view value_at(std::string_view key) const;
  std::string& slot(std::string_view key);
  void set(std::string_view key, std::string_view value);
  std::optional<std::int64_t> add(std::string_view key, std::int64_t amount);
  void compare_set(ClientId client, const Request& request);
  bool erase(std::string_view key);
  void pop(ClientId client, std::string_view key);
  std::optional<std::string> multi_get(ClientId client, const Request& request);
  std::optional<std::string> count_up(ClientId client, const Request& request);
  void give_up(ClientId client);
  void wait(ClientId client, const Request& request);
  void enlist(ClientId client, std::string_view key, std::optional<std::int64_t> barrier_size);
  void wake(std::string_view key, std::optional<std::int64_t> count = std::nullopt, std::size_t most = SIZE_MAX);

  template <class Integer>
  void reply_integer(ClientId client, Integer value);
  void reply_string(ClientId client, std::string_view value);

  Reply reply_;
  std::size_t capacity_;
  std::size_t stored_ = 0;
  ByKey<std::string> values_;
  ByKey<std::deque<std::string>> queues_;
  ByKey<Waiters> waiters_;
  std::string given_up_on_;
  std::unordered_map<ClientId, std::map<std::string, Waiters::iterator, std::less<>>> awaited_;
};

}  // namespace gpulaunch::store
