#include "launcher/base/async.hpp"

#include <thread>

namespace gpulaunch {

void start(Loop& loop, Async<> coroutine) {
  asio::co_spawn(loop, std::move(coroutine), [](const std::exception_ptr& error) {
    if (error) std::rethrow_exception(error);
  });
}

Async<> pause_for(Loop& loop, Duration duration) {
  asio::steady_timer timer(loop, duration);
  co_await timer.async_wait(asio::use_awaitable);
}

void Condition::notify() {
  for (const auto& waiter : std::exchange(waiters_, {})) {
    if (const auto timer = waiter.lock()) timer->cancel();
  }
}

Async<bool> Condition::wait(Instant deadline) {
  const auto timer = std::make_shared<asio::steady_timer>(loop_, deadline);
  waiters_.push_back(timer);
  ErrorCode cancelled;
  co_await timer->async_wait(into(cancelled));
  co_return static_cast<bool>(cancelled);
}

Async<bool> Condition::wait_for(const bool& flag, Instant deadline) {
  while (!flag && Clock::now() < deadline) co_await wait(deadline);
  co_return flag;
}

struct Completion::State {
  explicit State(Loop& owner) : loop(owner), changed(owner) {}
  Loop& loop;
  Condition changed;
  bool done = false;
};

Completion::Completion(Loop& loop) : state_(std::make_shared<State>(loop)) {}

std::function<void()> Completion::callback() const {
  return [state = state_] {
    asio::post(state->loop, [state] {
      state->done = true;
      state->changed.notify();
    });
  };
}

Async<bool> Completion::wait(Instant deadline) { return state_->changed.wait_for(state_->done, deadline); }

Async<bool> run_blocking(Loop& loop, std::function<void()> work, Instant deadline) {
  Completion completion(loop);
  const auto error = std::make_shared<std::exception_ptr>();
  std::thread([work = std::move(work), error, done = completion.callback()] {
    try {
      work();
    } catch (...) {
      *error = std::current_exception();
    }
    done();
  }).detach();
  const bool finished = co_await completion.wait(deadline);
  if (finished && *error) std::rethrow_exception(*error);
  co_return finished;
}

void Alarm::set(Instant when, std::function<void()> action) {
  // The handler holds the action weakly, so one that is already queued cannot fire after a cancel.
  pending_ = std::make_shared<std::function<void()>>(std::move(action));
  timer_.expires_at(when);
  timer_.async_wait([pending = std::weak_ptr(pending_)](const ErrorCode& /*error*/) {
    if (const auto due = pending.lock()) (*due)();
  });
}

}  // namespace gpulaunch
