#include "launcher/store/store.hpp"

#include <doctest/doctest.h>

#include <random>

using namespace gpulaunch;
using store::Operation;

namespace {

std::string counted_field(std::string_view content) {
  const std::uint64_t size = content.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size).append(content);
}

}  // namespace

TEST_CASE("a request may arrive in any pieces") {
  const auto request = "\x02" + counted_field("key") + counted_field("") + counted_field("new");
  for (std::size_t size = 0; size < request.size(); ++size) {
    const auto parsed = store::parse_request(std::string_view(request).substr(0, size));
    CHECK(parsed.state == store::Parsed::State::incomplete);
    CHECK((parsed.size > size && parsed.size <= request.size()));
  }
  const auto with_more = request + "\x07";
  CHECK(store::parse_request(with_more).size == request.size());
  CHECK(store::parse_request(with_more).request.values == std::vector<std::string_view>{"", "new"});
}

TEST_CASE("waiting") {
  std::map<store::ClientId, std::string> replies;
  store::Store keys([&](store::ClientId client, std::string_view bytes) { replies[client] += bytes; });
  const std::string released(1, '\0');
  SUBCASE("ends when the last key arrives") {
    keys.apply(1, {Operation::wait, {"a", "b", "a"}});
    keys.apply(2, {Operation::set, {"a"}, {""}});
    CHECK(replies[1].empty());
    keys.apply(2, {Operation::append, {"b"}, {""}});
    CHECK(replies[1] == released);
  }
  SUBCASE("is never answered after its cancellation") {
    keys.apply(1, {Operation::wait, {"a"}});
    keys.apply(1, {Operation::cancel_wait});
    keys.apply(2, {Operation::set, {"a"}, {""}});
    CHECK(replies[1] == "\x01");
  }
  SUBCASE("on a queue ends for one client an item, the earliest that is still there") {
    for (const store::ClientId client : {1, 2, 3}) keys.apply(client, {Operation::wait, {"q"}});
    keys.forget(1);
    keys.apply(9, {Operation::queue_push, {"q"}, {"x"}});
    CHECK(replies == std::map<store::ClientId, std::string>{{2, released}});
  }
}

TEST_CASE("a full store refuses writes until something is deleted") {
  store::Store keys([](store::ClientId, std::string_view) {}, 1000);
  const std::string large(2000, 'x');
  CHECK_FALSE(keys.apply(1, {Operation::set, {"a"}, {large}}));
  CHECK(keys.apply(1, {Operation::set, {"b"}, {"y"}}));
  CHECK_FALSE(keys.apply(1, {Operation::delete_key, {"a"}}));
  CHECK_FALSE(keys.apply(1, {Operation::set, {"b"}, {"y"}}));
}

TEST_CASE("whatever parses can be applied") {
  std::mt19937 random(1);
  store::Store keys([](store::ClientId, std::string_view) {});
  int applied = 0;
  for (int i = 0; i < 20000; ++i) {
    std::string bytes(1, static_cast<char>(random() % 21));
    for (int field = 0; field < 4; ++field) bytes += counted_field(std::string(random() % 2, '1'));
    const auto parsed = store::parse_request(bytes);
    if (parsed.state != store::Parsed::State::complete) continue;
    keys.apply(random() % 3, parsed.request);
    ++applied;
  }
  CHECK(applied > 10000);
}
