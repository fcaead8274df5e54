#include "launcher/process/output.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <termios.h>

#include <array>
#include <cerrno>
#include <cstdlib>

#include "launcher/base/log.hpp"
#include "launcher/base/threads.hpp"

namespace gpulaunch {
namespace {

constexpr auto partial_line_delay = 50ms;
constexpr std::size_t tail_size = 16U << 10U;
constexpr std::size_t chunk_size = 64U << 10U;
// Our own lines are dropped beyond this while the console is blocked.
constexpr std::size_t max_unsaid_bytes = 8U << 20U;
constexpr std::size_t max_read_ahead = 64U << 20U;
constexpr auto blocked_write_time = 200ms;
// Enough to empty any pipe or pseudo-terminal once, without following a worker that never stops writing.
constexpr int reads_per_drain = 32;

std::optional<Pipe> make_terminal_like(int original) {
  Fd master(::posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC));
  std::array<char, 64> name{};
  if (!master || ::unlockpt(master.get()) != 0 || ::ptsname_r(master.get(), name.data(), name.size()) != 0) {
    return std::nullopt;
  }
  Fd slave(::open(name.data(), O_RDWR | O_NOCTTY | O_CLOEXEC));
  termios modes{};
  winsize size{};
  if (!slave || ::tcgetattr(slave.get(), &modes) != 0) return std::nullopt;
  modes.c_oflag &= ~OPOST;  // the real terminal turns newlines into CRLF
  ::tcsetattr(slave.get(), TCSANOW, &modes);
  if (::ioctl(original, TIOCGWINSZ, &size) == 0) ::ioctl(slave.get(), TIOCSWINSZ, &size);
  return Pipe{std::move(master), std::move(slave)};
}

}  // namespace

Pipe make_output_pipe(std::optional<Stream> like_terminal) {
  const bool wanted = like_terminal && ::isatty(descriptor_of(*like_terminal)) != 0;
  auto terminal = wanted ? make_terminal_like(descriptor_of(*like_terminal)) : std::nullopt;
  auto pipe = terminal ? std::move(*terminal) : make_pipe();
  set_nonblocking(pipe.read.get());
  return pipe;
}

void Tail::add(std::string_view bytes) {
  const std::scoped_lock lock(mutex_);
  bytes_ += bytes.substr(bytes.size() - std::min(bytes.size(), tail_size));
  bytes_.erase(0, bytes_.size() - std::min(bytes_.size(), tail_size));
}

std::string Tail::get() const {
  const std::scoped_lock lock(mutex_);
  return bytes_;
}

OutputPump::OutputPump(Console& console, Stream stream)
    : console_(console),
      stream_(stream),
      own_writer_(console.make_writer("")),
      wakeup_(checked(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "cannot make an eventfd")),
      chunk_(chunk_size),
      thread_(start_thread([this] { run(); })) {}

OutputPump::~OutputPump() {
  request([this] { running_ = false; });
  thread_.join();
}

void OutputPump::request(std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  requests_.push_back(std::move(work));
  ::eventfd_write(wakeup_.get(), 1);
}

void OutputPump::add(OutputSource source) {
  {
    const std::scoped_lock lock(mutex_);
    added_.push_back(std::move(source));
  }
  request([this] {
    std::unique_lock lock(mutex_);
    auto writer = console_.make_writer(added_.front().prefix);
    auto& feed = feeds_.emplace_back(Feed{std::move(added_.front()), std::move(writer)});
    added_.pop_front();
    lock.unlock();
    if (!feed.source.read_ahead.empty()) pass_on(feed, std::exchange(feed.source.read_ahead, {}));
    if (feed.source.from) return;
    copy(feed);
    feeds_.pop_back();
  });
}

bool OutputPump::is_blocked() const { return writing_since_.load() < Clock::now() - blocked_write_time; }

void OutputPump::read_ahead() {
  const std::scoped_lock lock(mutex_);
  std::size_t held = 0;
  std::vector<char> chunk(chunk_size);
  for (auto& source : added_) {
    while (source.from && held + source.read_ahead.size() < max_read_ahead) {
      const auto got = ::read(source.from.get(), chunk.data(), chunk.size());
      if (got < 0 && errno == EAGAIN) break;
      got > 0 ? void(source.read_ahead.append(chunk.data(), got)) : source.from.reset();
    }
    if (source.file) source.file->close();
    held += source.read_ahead.size();
  }
}

void OutputPump::say(std::string lines) {
  {
    const std::scoped_lock lock(mutex_);
    if (unsaid_bytes_ > max_unsaid_bytes) return;
    unsaid_bytes_ += lines.size();
  }
  after_draining([this, lines = std::move(lines)] {
    show(own_writer_, lines);
    const std::scoped_lock lock(mutex_);
    unsaid_bytes_ -= lines.size();
  });
}

void OutputPump::after_draining(std::function<void()> callback) {
  request([this, callback = std::move(callback)] {
    drain();
    callback();
  });
}

void OutputPump::run() {
  while (running_) {
    wait_and_copy();
    std::unique_lock lock(mutex_);
    const auto requests = std::exchange(requests_, {});
    lock.unlock();
    for (const auto& work : requests) work();
  }
}

void OutputPump::wait_and_copy() {
  std::erase_if(feeds_, [](const Feed& feed) { return !feed.source.from; });
  const auto before = Clock::now();
  auto deadline = never;
  std::vector<pollfd> watched{{wakeup_.get(), POLLIN, 0}};
  for (const auto& feed : feeds_) {
    watched.push_back({feed.source.from.get(), POLLIN, 0});
    if (!feed.buffer.empty()) deadline = std::min(deadline, before + partial_line_delay - feed.held_for);
  }
  ::poll(watched.data(), watched.size(), poll_timeout(deadline));
  const auto now = Clock::now();
  eventfd_t count = 0;
  if (watched.front().revents != 0) ::eventfd_read(wakeup_.get(), &count);

  auto state = watched.begin();
  for (auto& feed : feeds_) {
    if (!feed.buffer.empty()) feed.held_for += now - before;
    if ((++state)->revents != 0) {
      copy(feed);
      continue;
    }
    // Time that we spent blocked on the console does not count, unless the worker had nothing more to give meanwhile.
    if (std::max(feed.held_for, now - feed.last_read) >= partial_line_delay && !feed.buffer.empty()) {
      show(feed.writer, feed.buffer.flush());
    }
  }
}

// False when there was nothing to read.
bool OutputPump::copy(Feed& feed) {
  auto& source = feed.source;
  const auto got = source.from ? ::read(source.from.get(), chunk_.data(), chunk_.size()) : 0;
  if (got < 0 && errno == EAGAIN) return false;
  if (got <= 0) {
    show(feed.writer, feed.buffer.flush());
    if (source.filter) source.filter->finish();
    source.from.reset();
    return false;
  }
  pass_on(feed, {chunk_.data(), static_cast<std::size_t>(got)});
  return true;
}

void OutputPump::pass_on(Feed& feed, std::string_view bytes) {
  auto& source = feed.source;
  feed.last_read = Clock::now();
  if (source.bytes_seen) *source.bytes_seen += bytes.size();
  if (source.tail) source.tail->add(bytes);
  if (source.file) source.file->write(bytes);
  if (source.filter) source.filter->feed(bytes);
  if (source.to_console) {
    const bool was_holding = !feed.buffer.empty();
    const auto ready = feed.buffer.feed(bytes);
    if (!was_holding || !ready.empty()) feed.held_for = {};
    show(feed.writer, ready);
  }
}

void OutputPump::drain() {
  for (auto& feed : feeds_) {
    int reads = 0;
    while (reads < reads_per_drain && copy(feed)) ++reads;
  }
}

void OutputPump::show(LineWriter& writer, std::string_view content) {
  if (content.empty()) return;
  writing_since_ = Clock::now();
  const int error = console_.write(stream_, writer, content);
  writing_since_ = never;
  if (error != 0) {
    log::warn(text("cannot write to {}: {}. That output is dropped, and the job goes on",
                   stream_ == Stream::out ? "stdout" : "stderr", error_text(error)));
  }
}

}  // namespace gpulaunch
