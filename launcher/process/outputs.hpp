#pragma once

#include "launcher/base/log.hpp"
#include "launcher/base/threads.hpp"
#include "launcher/process/output.hpp"

namespace gpulaunch {

// A supervisor's stdout and stderr, which never block it. Its log goes there too, for as long as this lives.
class Outputs {
 public:
  Outputs(Loop& loop, Console& console)
      : loop_(loop),
        out_(console, Stream::out),
        err_(console, Stream::err),
        log_([this](std::string line) { err_.say(std::move(line)); }) {}

  OutputPump& operator[](Stream stream) { return stream == Stream::out ? out_ : err_; }

  [[nodiscard]] bool is_blocked() const { return out_.is_blocked() || err_.is_blocked(); }

  // Both wait until what has been written so far is out, or until the deadline.
  Async<> drain(Stream stream, Instant deadline) {
    Completion drained(loop_);
    (*this)[stream].after_draining(drained.callback());
    co_await drained.wait(deadline);
  }

  Async<> drain(Instant deadline) {
    co_await drain(Stream::out, deadline);
    co_await drain(Stream::err, deadline);
  }

 private:
  Loop& loop_;
  OutputPump out_;
  OutputPump err_;
  log::Redirection log_;
};

}  // namespace gpulaunch
