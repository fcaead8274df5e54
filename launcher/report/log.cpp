#include "launcher/report/log.hpp"

#define FMT_HEADER_ONLY
#include <spdlog/logger.h>
#include <spdlog/sinks/base_sink.h>

#include <mutex>

#include "launcher/base/fd.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch::log {
namespace {

class FunctionSink final : public spdlog::sinks::base_sink<std::mutex> {
 public:
  explicit FunctionSink(std::function<void(std::string)> target) : target_(std::move(target)) {}

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    target_(std::string(line.data(), line.size()));
  }
  void flush_() override {}

  std::function<void(std::string)> target_;
};

spdlog::logger make_logger(std::function<void(std::string)> sink, Verbosity verbosity) {
  spdlog::logger made("gpulaunch", std::make_shared<FunctionSink>(std::move(sink)));
  const bool verbose = verbosity == Verbosity::verbose;
  made.set_pattern(verbose ? "%n %T.%e: %v" : "%n: %v");
  made.set_level(verbosity == Verbosity::quiet ? spdlog::level::warn : spdlog::level::info);
  if (verbose) made.set_level(spdlog::level::debug);
  return made;
}

spdlog::logger& logger() {
  static auto current = make_logger([](const std::string& line) { write_all(STDERR_FILENO, line); }, Verbosity::normal);
  return current;
}

void write(spdlog::level::level_enum level, const std::string& line) {
  if (logger().should_log(level)) logger().log(level, spdlog::string_view_t(printable(line)));
}

}  // namespace

void route_to(std::function<void(std::string)> sink, Verbosity verbosity) {
  logger() = make_logger(std::move(sink), verbosity);
}

void debug(const std::string& line) { write(spdlog::level::debug, line); }
void info(const std::string& line) { write(spdlog::level::info, line); }
void warn(const std::string& line) { write(spdlog::level::warn, "warning: " + line); }
void error(const std::string& line) { write(spdlog::level::err, line); }

}  // namespace gpulaunch::log
