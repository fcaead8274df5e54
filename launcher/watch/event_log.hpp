#pragma once

#include "launcher/base/async.hpp"
#include "launcher/base/json.hpp"

namespace gpulaunch {

// Appends lines of JSON to a file, off the event loop. With no path, does nothing.
class EventLog {
 public:
  EventLog(Loop& loop, std::string path) : loop_(loop), path_(std::move(path)), changed_(loop) {}

  // Adds the time.
  void add(Json event);
  Async<> flush(Instant deadline) { co_await changed_.wait_for(idle_, deadline); }

 private:
  Async<> write_queued();

  Loop& loop_;
  std::string path_;
  Condition changed_;
  std::string queued_;
  bool idle_ = true;
};

}  // namespace gpulaunch
