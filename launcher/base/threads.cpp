#include "launcher/base/threads.hpp"

#include <boost/asio/post.hpp>
#include <condition_variable>
#include <deque>
#include <mutex>

namespace gpulaunch {
namespace {

// Threads are kept, since the workers may later use up the limit on processes. Work then waits for a free one.
class ThreadPool {
 public:
  void submit(std::function<void()> work, std::function<void()> done) {
    const std::scoped_lock lock(mutex_);
    try {
      if (queue_.size() + busy_ >= threads_) {
        start_thread([this] { serve(); }).detach();
        ++threads_;
      }
    } catch (const std::system_error&) {
      if (threads_ == 0) throw;
    }
    queue_.emplace_back(std::move(work), std::move(done));
    has_work_.notify_one();
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      has_work_.wait(lock, [this] { return !queue_.empty(); });
      auto [work, done] = std::move(queue_.front());
      queue_.pop_front();
      ++busy_;
      lock.unlock();
      std::exchange(work, nullptr)();
      lock.lock();
      --busy_;
      done();
    }
  }

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::deque<std::pair<std::function<void()>, std::function<void()>>> queue_;
  std::size_t threads_ = 0;
  std::size_t busy_ = 0;
};

Async<> run_to_the_end(Loop& loop, std::function<void()> work, std::exception_ptr& error) {
  try {
    co_await run_blocking(loop, std::move(work), never);
  } catch (...) {
    error = std::current_exception();
  }
}

}  // namespace

std::thread start_thread(std::function<void()> work) {
  try {
    return std::thread(std::move(work));
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(), "cannot start a thread");
  }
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
  // Never destroyed: a thread may be blocked for ever.
  static auto& pool = *new ThreadPool;
  Completion completion(loop);
  const auto error = std::make_shared<std::exception_ptr>();
  const auto guarded = [work = std::move(work), error] {
    try {
      work();
    } catch (...) {
      *error = std::current_exception();
    }
  };
  pool.submit(guarded, completion.callback());
  const bool finished = co_await completion.wait(deadline);
  if (finished && *error) std::rethrow_exception(*error);
  co_return finished;
}

Async<> compute(Loop& loop, std::function<void()> work) {
  std::exception_ptr error;
  co_await with_cleanup(throw_if_cancelled(), run_to_the_end(loop, std::move(work), error));
  if (error) std::rethrow_exception(error);
}

}  // namespace gpulaunch
