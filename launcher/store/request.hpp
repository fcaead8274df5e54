// The requests of PyTorch's TCPStore client, in the dialect of torch 2.3 and later. Integers are in host byte order.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace gpulaunch::store {

inline constexpr std::uint32_t validation_magic = 0x3C85F7CE;
inline constexpr std::size_t max_key_size = 64U << 10U;
inline constexpr std::size_t max_value_size = 64U << 20U;
inline constexpr std::size_t max_keys_in_request = 1U << 20U;
// For a request and for a reply.
inline constexpr std::size_t max_message_size = 256U << 20U;

enum class Operation : std::uint8_t {
  validate,
  set,
  compare_set,
  get,
  add,
  check,
  wait,
  count_keys,
  delete_key,
  append,
  multi_get,
  multi_set,
  cancel_wait,
  ping,
  queue_push,
  queue_pop,
  queue_length,
  list_keys,
  barrier,
};

// Points into the bytes that it was parsed from.
struct Request {
  Operation operation = Operation::validate;
  std::vector<std::string_view> keys;
  std::vector<std::string_view> values;
  std::int64_t number = 0;
};

struct Parsed {
  enum class State { complete, incomplete, invalid };
  State state = State::invalid;
  // Complete: the request's length. Incomplete: how many bytes there must be before it is worth trying again.
  std::size_t size = 0;
  Request request;
};

Parsed parse_request(std::string_view bytes);

}  // namespace gpulaunch::store
