#pragma once

#include "launcher/base/async.hpp"
#include "launcher/process/output.hpp"

namespace gpulaunch {

// An agent's stdout and stderr.
class Outputs {
 public:
  Outputs(Loop& loop, Console& console) : loop_(loop), out_(console, Stream::out), err_(console, Stream::err) {}

  OutputPump& operator[](Stream stream) { return stream == Stream::out ? out_ : err_; }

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
};

}  // namespace gpulaunch
