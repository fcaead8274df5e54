#pragma once

#include "launcher/base/async.hpp"
#include "launcher/base/json.hpp"
#include "launcher/report/events.hpp"

namespace gpulaunch {

// The line that --events gets; null for an event that has none.
Json event_json(const Event& event);
Json notice_json(const message::Notice& notice);

// Appends lines of JSON to a file, off the event loop. With no path, does nothing.
class EventLog {
 public:
  EventLog(Loop& loop, std::string path) : loop_(loop), path_(std::move(path)), writing_(loop) {}

  // Adds the time.
  void add(Json event);
  Async<> flush(Instant deadline) { return writing_.wait(deadline); }

 private:
  Async<> write_queued();

  Loop& loop_;
  std::string path_;
  Scope writing_;
  std::string queued_;
  bool idle_ = true;
};

}  // namespace gpulaunch
