#include "launcher/base/async.hpp"

#include <boost/asio/bind_cancellation_slot.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/this_coro.hpp>

namespace gpulaunch {

void start(Loop& loop, Async<> coroutine) {
  asio::co_spawn(loop, std::move(coroutine), [](const std::exception_ptr& error) {
    if (error) std::rethrow_exception(error);
  });
}

void run_for_ever(Loop& loop, Async<> main, const std::function<void(const std::exception&)>& on_error) {
  asio::co_spawn(loop, std::move(main), [](const std::exception_ptr& /*error*/) { std::abort(); });
  while (true) {
    try {
      loop.run();
    } catch (const std::exception& error) {
      on_error(error);
    }
  }
}

Async<> pause_for(Loop& loop, Duration duration) {
  asio::steady_timer timer(loop, duration);
  co_await timer.async_wait(asio::use_awaitable);
}

Async<> throw_if_cancelled() { co_return; }

Async<> with_cleanup(Async<> body, Async<> cleanup) {
  std::exception_ptr error;
  try {
    co_await std::move(body);
  } catch (...) {
    error = std::current_exception();
  }
  const bool was_throwing = co_await asio::this_coro::throw_if_cancelled();
  co_await asio::this_coro::throw_if_cancelled(false);
  co_await std::move(cleanup);
  co_await asio::this_coro::throw_if_cancelled(was_throwing);
  if (error) std::rethrow_exception(error);
  co_await throw_if_cancelled();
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

void Scope::start(Async<> coroutine) {
  const auto entry = running_.emplace(running_.end());
  const auto on_end = [this, entry](const std::exception_ptr& error) {
    // A turn later, when the coroutine no longer uses its signal.
    asio::post(loop_, [this, entry, error = entry->is_cancelled ? nullptr : error] {
      running_.erase(entry);
      ended_.notify();
      if (error) std::rethrow_exception(error);
    });
  };
  asio::co_spawn(loop_, std::move(coroutine), asio::bind_cancellation_slot(entry->signal.slot(), on_end));
}

void Scope::cancel() {
  for (auto& entry : running_) {
    if (!std::exchange(entry.is_cancelled, true)) entry.signal.emit(asio::cancellation_type::terminal);
  }
}

Async<> Scope::wait(Instant deadline) {
  while (!running_.empty() && Clock::now() < deadline) co_await ended_.wait(deadline);
}

Async<> Scope::close() {
  cancel();
  co_await wait();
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
