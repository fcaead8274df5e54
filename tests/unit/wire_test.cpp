#include <doctest/doctest.h>

#include <atomic>

#include "launcher/base/parallel.hpp"
#include "launcher/model/settings.hpp"
#include "launcher/protocol/wire.hpp"

namespace gpulaunch {
namespace {

message::OpenRound round_of(Strings payloads) { return {{{{}, std::move(payloads)}}}; }

Strings payloads_in(const std::string& body) {
  return std::get<message::OpenRound>(wire::read_to_server(body)).groups.at(0).payloads;
}

TEST_CASE("payloads arrive as they were sent, whether or not they repeat") {
  const std::string long_one(5000, '7');
  const Strings payloads{"", "1", "1", "1", "", "", "2", "1", long_one, long_one, "2"};
  CHECK(payloads_in(wire::encode(round_of(payloads))) == payloads);
}

TEST_CASE("a task that is the same on every node is sent once") {
  const Strings payloads(max_nodes_in_job, std::string(1000, '7'));
  const auto body = wire::encode(round_of(payloads));
  CHECK(body.size() < 1000 + 10 * payloads.size());
  CHECK((payloads_in(body) == payloads));
}

TEST_CASE("a frame that repeats a payload for more nodes than a job has is refused") {
  CHECK_THROWS(payloads_in(wire::encode(round_of(Strings(2 * max_nodes_in_job, "7")))));
}

TEST_CASE("work that is shared among cores is all done once, and its error is not lost") {
  for (const std::size_t size : {0, 1, 255, 256, 257, 5001}) {
    std::vector<std::atomic<int>> calls(size);
    count_in_parallel(size, [&](std::size_t place) { ++calls[place]; });
    CHECK(std::ranges::count_if(calls, [](const auto& count) { return count == 1; }) == size);
  }
  const auto fail_last = [](std::size_t place) { return place < 5000 ? 0 : throw std::runtime_error("the last"); };
  CHECK_THROWS_WITH(count_in_parallel(5001, fail_last), "the last");
}

}  // namespace
}  // namespace gpulaunch
