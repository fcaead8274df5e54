#pragma once

#include "launcher/base/async.hpp"
#include "launcher/report/timeline.hpp"

namespace gpulaunch {

// Keeps the file of a run's --html current.
class PageFile {
 public:
  // Nothing is done with an empty path.
  PageFile(Loop& loop, std::string path, const LaunchState& state)
      : loop_(loop), path_(std::move(path)), state_(state), writing_(loop) {}

  // After the state has taken it.
  void add(const Event& event);
  // Until the page of an ended job has been written.
  Async<> flush(Instant deadline) { return writing_.wait(deadline); }

 private:
  [[nodiscard]] bool is_ours() const;
  Async<> write_while_stale();

  Loop& loop_;
  std::string path_;
  const LaunchState& state_;
  Timeline timeline_;
  Scope writing_;
  Condition ended_{loop_};
  bool is_stale_ = false;
  bool is_writing_ = false;
  bool has_warned_ = false;
};

}  // namespace gpulaunch
