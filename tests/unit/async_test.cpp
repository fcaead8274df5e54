#include <doctest/doctest.h>

#include <atomic>

#include "launcher/base/threads.hpp"

using namespace gpulaunch;

namespace {

Async<> wait_for_ever(Loop& loop) {
  Condition nothing(loop);
  while (true) co_await nothing.wait();
}

Async<> break_down() {
  throw std::runtime_error("broken");
  co_return;
}

Async<> count_after_a_pause(Loop& loop, int& count) {
  co_await pause_for(loop, 1ms);
  ++count;
}

Async<> clean_up_and_go_on(Loop& loop, Async<> body, int& cleanups, int& continuations) {
  co_await with_cleanup(std::move(body), count_after_a_pause(loop, cleanups));
  ++continuations;
}

}  // namespace

TEST_CASE("a clean-up runs however its body ends, and only a body that returns is followed by more") {
  static Loop loop;
  Scope scope(loop);
  int cleanups = 0;
  int continuations = 0;
  scope.start(clean_up_and_go_on(loop, throw_if_cancelled(), cleanups, continuations));
  loop.run();
  CHECK(std::pair(cleanups, continuations) == std::pair(1, 1));

  scope.start(clean_up_and_go_on(loop, break_down(), cleanups, continuations));
  loop.restart();
  CHECK_THROWS_WITH(loop.run(), "broken");
  CHECK(std::pair(cleanups, continuations) == std::pair(2, 1));

  scope.start(clean_up_and_go_on(loop, wait_for_ever(loop), cleanups, continuations));
  loop.restart();
  loop.poll();
  scope.cancel();
  loop.run();
  CHECK(std::pair(cleanups, continuations) == std::pair(3, 1));
}

TEST_CASE("the loop goes on during a computation, and a cancelled caller still waits for it") {
  static Loop loop;
  Scope scope(loop);
  std::atomic<bool> may_end = false;
  std::atomic<bool> has_ended = false;
  scope.start(compute(loop, [&] {
    may_end.wait(false);
    has_ended = true;
  }));
  loop.poll();
  scope.cancel();
  Alarm alarm(loop);
  alarm.set(Clock::now() + 5ms, [&] {
    may_end = true;
    may_end.notify_one();
  });
  loop.run();
  CHECK(has_ended);
}
