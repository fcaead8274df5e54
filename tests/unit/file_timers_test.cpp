#include "launcher/workers/file_timers.hpp"

#include <doctest/doctest.h>

#include "launcher/base/json.hpp"

using namespace gpulaunch;

TEST_CASE("a timer expires unless it is released or set again, and junk changes nothing") {
  const Instant start;
  TimerTable timers;
  const auto request = [&](int pid, const char* scope, double expiry) {
    timers.take(dump_json({{"pid", pid}, {"scope_id", scope}, {"expiration_time", expiry}, {"signal", 9}}), start,
                1000);
  };
  request(1, "step", 1005);
  request(2, "step", 1002);
  request(2, "load", 1001);
  request(2, "load", 1009);
  request(2, "step", -1);
  for (const auto* junk : {"", "{", "[]", R"({"pid": "x"})"}) timers.take(junk, start, 1000);
  CHECK(timers.next_expiry() == start + 5s);
  CHECK_FALSE(timers.take_expired(start + 4s));
  CHECK(timers.take_expired(start + 10s).value_or(FileTimer()).pid == 1);
  CHECK(timers.take_expired(start + 10s).value_or(FileTimer()).scope == "load");
  CHECK(timers.next_expiry() == never);
}
