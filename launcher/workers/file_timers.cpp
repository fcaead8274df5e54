#include "launcher/workers/file_timers.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <csignal>

#include "launcher/base/json.hpp"
#include "launcher/base/log.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t most_timers = 65536;
constexpr std::size_t timer_pipe_bytes = 1U << 20U;

struct TimerRequest {
  pid_t pid = 0;
  std::string scope_id;
  double expiration_time = -1;  // negative for a release
  int signal = 0;
};
GPULAUNCH_JSON(TimerRequest, pid, scope_id, expiration_time, signal)

}  // namespace

void TimerTable::take(std::string_view request, Instant now, double seconds_since_epoch) {
  try {
    const auto [pid, scope, expiration_time, signal] = parse_json(request).get<TimerRequest>();
    timers_.erase({pid, scope});
    const double seconds = std::max(expiration_time - seconds_since_epoch, 0.0);
    if (expiration_time >= 0 && timers_.size() < most_timers)
      timers_[{pid, scope}] = {pid, scope, signal > 0 && signal < NSIG ? signal : 0, now + from_seconds(seconds),
                               seconds};
  } catch (const std::exception& error) {
    log::debug("a line in the timer file is no request: " + json_problem(error));
  }
}

Instant TimerTable::next_expiry() const {
  auto next = never;
  for (const auto& [key, timer] : timers_) next = std::min(next, timer.expiry);
  return next;
}

std::optional<FileTimer> TimerTable::take_expired(Instant now) {
  const auto first = std::ranges::min_element(timers_, {}, [](const auto& entry) { return entry.second.expiry; });
  if (first == timers_.end() || first->second.expiry > now) return std::nullopt;
  return std::move(timers_.extract(first).mapped());
}

Fd make_timer_pipe(const fs::path& path) {
  std::error_code ignored;
  if (fs::is_fifo(path, ignored) || fs::file_size(path, ignored) == 0) fs::remove(path);
  checked(::mkfifo(path.c_str(), 0600), path);
  // As a writer too, so that the pipe does not end with each client.
  Fd pipe(checked(::open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC), path));
  // A client that finds it full fails, and does not wait.
  ::fcntl(pipe.get(), F_SETPIPE_SZ, timer_pipe_bytes);
  return pipe;
}

void FileTimers::read_requests() {
  std::array<char, PIPE_BUF> chunk{};
  for (std::size_t total = 0; total <= timer_pipe_bytes;) {
    const auto got = ::read(pipe_.native_handle(), chunk.data(), chunk.size());
    if (got <= 0) return;
    total += got;
    unread_.append(chunk.data(), got);
    for (auto end = unread_.find('\n'); end != std::string::npos; end = unread_.find('\n')) {
      table_.take(std::string_view(unread_).substr(0, end), Clock::now(), seconds_since_epoch());
      unread_.erase(0, end + 1);
    }
    if (unread_.size() > PIPE_BUF) unread_.clear();
  }
}

Async<FileTimer> FileTimers::next_expired() {
  while (true) {
    // First, since a release may be waiting there.
    const auto now = Clock::now();
    read_requests();
    if (auto timer = table_.take_expired(now)) co_return std::move(*timer);
    alarm_.set(table_.next_expiry(), [this] { pipe_.cancel(); });
    ErrorCode expired;
    co_await pipe_.async_wait(asio::posix::stream_descriptor::wait_read, into(expired));
    co_await throw_if_cancelled();
  }
}

}  // namespace gpulaunch
