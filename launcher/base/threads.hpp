// Work that must not hold up the event loop.
#pragma once

#include <optional>
#include <system_error>
#include <thread>
#include "launcher/base/async.hpp"

namespace gpulaunch {

// Throws std::system_error, which says that it was a thread.
std::thread start_thread(std::function<void()> work);

// Something that another thread finishes and a coroutine waits for.
class Completion {
 public:
  explicit Completion(Loop& loop);
  // Safe to call on any thread, also after the wait has ended.
  [[nodiscard]] std::function<void()> callback() const;
  Async<bool> wait(Instant deadline);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// For work that may block on a file system or a name server. Rethrows its exception. False when the deadline came
// first. The work then goes on, as it does after a cancellation, so it must own all that it touches.
Async<bool> run_blocking(Loop& loop, std::function<void()> work, Instant deadline);

// The same, for work with a result.
template <class Work, class Result = std::invoke_result_t<Work>>
Async<std::optional<Result>> call_blocking(Loop& loop, Work work, Instant deadline) {
  const auto result = std::make_shared<Result>();
  const std::function<void()> keep_result = [result, work] { *result = work(); };
  const bool in_time = co_await run_blocking(loop, keep_result, deadline);
  co_return in_time ? std::optional(std::move(*result)) : std::nullopt;
}

// The same, for work whose failure or delay only costs its result.
template <class Result>
Async<Result> try_blocking(Loop& loop, std::function<Result()> work, Duration timeout) {
  try {
    const auto result = co_await call_blocking(loop, work, Clock::now() + timeout);
    co_return result.value_or(Result());
  } catch (const std::system_error&) {
    co_return Result();
  }
}

// For work that does no I/O, and may take long. Even a cancelled caller waits for it, so it may use references.
Async<> compute(Loop& loop, std::function<void()> work);

}  // namespace gpulaunch
