#pragma once

// Boost 1.74's awaitable.hpp uses std::exchange without including its header.
#include <utility>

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

#include "launcher/base/time.hpp"

// GCC 12 destroys a braced or lambda temporary twice when it stands inside a co_await expression. Name it first.

namespace gpulaunch {

namespace asio = boost::asio;
using Loop = asio::io_context;
using Tcp = asio::ip::tcp;
using ErrorCode = boost::system::error_code;
template <class Result = void>
using Async = asio::awaitable<Result>;

// The completion token that reports into `error` instead of throwing.
inline auto into(ErrorCode& error) { return asio::redirect_error(asio::use_awaitable, error); }

// Runs a coroutine beside the others. An exception that it lets out leaves Loop::run.
void start(Loop& loop, Async<> coroutine);
Async<> pause_for(Loop& loop, Duration duration);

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

// Runs work that may block on a slow file system or name server on a thread of its own, and rethrows its exception.
// False when the deadline came first. The work then goes on, so it must own all that it touches.
Async<bool> run_blocking(Loop& loop, std::function<void()> work, Instant deadline = never);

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
