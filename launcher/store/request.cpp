#include "launcher/store/request.hpp"

#include <cstring>

namespace gpulaunch::store {
namespace {

// After the first field that is missing or too long, every read is empty.
class Cursor {
 public:
  explicit Cursor(std::string_view bytes) : bytes_(bytes) {}

  template <class Integer>
  Integer integer() {
    Integer value = 0;
    if (const auto field = take(sizeof value); ok()) std::memcpy(&value, field.data(), field.size());
    return value;
  }

  std::uint64_t length(std::size_t limit) {
    const auto value = integer<std::uint64_t>();
    if (value > limit) reject();
    return ok() ? value : 0;
  }

  std::string_view string(std::size_t limit) { return take(length(limit)); }
  void reject() { state_ = Parsed::State::invalid; }
  [[nodiscard]] bool ok() const { return state_ == Parsed::State::complete; }
  [[nodiscard]] Parsed::State state() const { return state_; }
  [[nodiscard]] std::size_t position() const { return position_; }

 private:
  std::string_view take(std::size_t size) {
    if (!ok()) return {};
    position_ += size;
    if (position_ > bytes_.size()) state_ = Parsed::State::incomplete;
    if (position_ > max_message_size) reject();
    return ok() ? bytes_.substr(position_ - size, size) : std::string_view();
  }

  std::string_view bytes_;
  std::size_t position_ = 0;
  Parsed::State state_ = Parsed::State::complete;
};

}  // namespace

Parsed parse_request(std::string_view bytes) {
  Cursor cursor(bytes);
  Request request{.operation = static_cast<Operation>(cursor.integer<std::uint8_t>())};
  const auto key = [&] { request.keys.push_back(cursor.string(max_key_size)); };
  const auto value = [&] { request.values.push_back(cursor.string(max_value_size)); };
  switch (request.operation) {
    case Operation::validate:
    case Operation::ping:
      request.number = cursor.integer<std::uint32_t>();
      break;
    case Operation::get:
    case Operation::delete_key:
    case Operation::queue_pop:
    case Operation::queue_length:
      key();
      break;
    case Operation::set:
    case Operation::append:
    case Operation::queue_push:
      key();
      value();
      break;
    case Operation::compare_set:
      key();
      value();
      value();
      break;
    case Operation::add:
    case Operation::barrier:
      key();
      request.number = cursor.integer<std::int64_t>();
      break;
    case Operation::check:
    case Operation::wait:
    case Operation::multi_get:
    case Operation::multi_set:
      for (auto left = cursor.length(max_keys_in_request); left > 0 && cursor.ok(); --left) {
        key();
        if (request.operation == Operation::multi_set) value();
      }
      break;
    case Operation::count_keys:
    case Operation::cancel_wait:
    case Operation::list_keys:
      break;
    default:
      cursor.reject();
  }
  return {cursor.state(), cursor.position(), std::move(request)};
}

}  // namespace gpulaunch::store
