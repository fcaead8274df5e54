#include "launcher/base/log.hpp"

#define FMT_HEADER_ONLY
#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>

#include <mutex>

#include <poll.h>
#include <array>
#include "launcher/base/fd.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch::log {
namespace {

constexpr auto blocked_stderr_timeout = 2s;

// Stop signals are blocked in most of our processes, so a write that waited for ever could not be interrupted.
void write_to_stderr(const std::string& line) {
  if (wait_until_ready(STDERR_FILENO, POLLOUT, Clock::now() + blocked_stderr_timeout)) write_all(STDERR_FILENO, line);
}

class FunctionSink final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  Sink exchange(Sink target) {
    const std::scoped_lock lock(mutex_);
    return std::exchange(target_, std::move(target));
  }

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    target_(std::string(line.data(), line.size()));
  }
  void flush_() override {}

  Sink target_ = write_to_stderr;
};

struct Logger {
  Logger() { lines.set_pattern("%n: %v"); }
  std::shared_ptr<FunctionSink> sink = std::make_shared<FunctionSink>();
  spdlog::logger lines{"gpulaunch", sink};
};

Logger& logger() {
  static Logger only;
  return only;
}

void write(spdlog::level::level_enum level, const std::string& line) {
  if (logger().lines.should_log(level)) logger().lines.log(level, spdlog::string_view_t(printable(line)));
}

}  // namespace

void set_verbosity(Verbosity verbosity) {
  constexpr std::array levels{spdlog::level::warn, spdlog::level::info, spdlog::level::debug};
  logger().lines.set_level(levels.at(static_cast<std::size_t>(verbosity)));
  if (verbosity == Verbosity::verbose) logger().lines.set_pattern("%n %T.%e: %v");
}

bool is_verbose() { return logger().lines.should_log(spdlog::level::debug); }

Redirection::Redirection(Sink sink) : previous_(logger().sink->exchange(std::move(sink))) {}
Redirection::~Redirection() { logger().sink->exchange(std::move(previous_)); }

void debug(const std::string& line) { write(spdlog::level::debug, line); }
void info(const std::string& line) { write(spdlog::level::info, line); }
void warn(const std::string& line) { write(spdlog::level::warn, "warning: " + line); }
void error(const std::string& line) { write(spdlog::level::err, line); }

}  // namespace gpulaunch::log
