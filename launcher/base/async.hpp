#pragma once

#include <boost/asio/awaitable.hpp>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/write.hpp>
#include <functional>
#include <list>
#include <memory>

#include <boost/asio/cancellation_signal.hpp>
#include "launcher/base/time.hpp"

// GCC takes Asio's own allocation of a coroutine's frame for a mismatch, wherever it inlines only one half of it.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmismatched-new-delete"
#endif

// GCC 12 destroys a braced, lambda or conditional temporary twice inside a co_await expression. Name it first.

namespace gpulaunch {

namespace asio = boost::asio;
using Loop = asio::io_context;
using Tcp = asio::ip::tcp;
using ErrorCode = boost::system::error_code;
template <class Result = void>
using Async = asio::awaitable<Result>;

// The completion token that reports into `error` instead of throwing.
inline auto into(ErrorCode& error) { return asio::redirect_error(asio::use_awaitable, error); }

// Runs a coroutine that owns all that it touches, and that nobody waits for. Its exception leaves Loop::run.
void start(Loop& loop, Async<> coroutine);
// Runs a process's main coroutine, which ends by exiting and must not throw. Every other exception goes to `on_error`.
[[noreturn]] void run_for_ever(Loop& loop, Async<> main, const std::function<void(const std::exception&)>& on_error);
Async<> pause_for(Loop& loop, Duration duration);

// Cancellation is Asio's: the wait in progress ends, and every later co_await throws. This one does nothing else.
Async<> throw_if_cancelled();
// Runs `cleanup` to its end however `body` ends: by return, by exception or by cancellation.
Async<> with_cleanup(Async<> body, Async<> cleanup);

template <class Action>
class OnExit {
 public:
  explicit OnExit(Action action) : action_(std::move(action)) {}
  OnExit(const OnExit&) = delete;
  OnExit& operator=(const OnExit&) = delete;
  ~OnExit() { action_(); }

 private:
  Action action_;
};

// A condition variable for coroutines on one loop.
class Condition {
 public:
  explicit Condition(Loop& loop) : loop_(loop) {}
  void notify();
  // False when the deadline came first.
  Async<bool> wait(Instant deadline = never);
  // Waits for a flag that is set before a notify.
  Async<bool> wait_for(const bool& flag, Instant deadline = never);

 private:
  Loop& loop_;
  std::list<std::weak_ptr<asio::steady_timer>> waiters_;
};

// Owns coroutines, and through their frames the processes that they started. It must outlive them.
class Scope {
 public:
  explicit Scope(Loop& loop) : loop_(loop), ended_(loop) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() = default;

  // The coroutine's exception leaves Loop::run, unless it was cancelled.
  void start(Async<> coroutine);
  // Those that run now.
  void cancel();
  // Until none is left.
  Async<> wait(Instant deadline = never);
  // Cancels, and waits.
  Async<> close();

 private:
  struct Entry {
    asio::cancellation_signal signal;
    bool is_cancelled = false;
  };

  Loop& loop_;
  Condition ended_;
  std::list<Entry> running_;
};

// One pending call; setting it again replaces the last.
class Alarm {
 public:
  explicit Alarm(Loop& loop) : timer_(loop) {}
  void set(Instant when, std::function<void()> action);
  void cancel() { pending_.reset(); }

 private:
  asio::steady_timer timer_;
  std::shared_ptr<std::function<void()>> pending_;
};

}  // namespace gpulaunch
