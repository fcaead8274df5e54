#pragma once

#include "launcher/base/async.hpp"
#include "launcher/report/page_past.hpp"

namespace gpulaunch {

// Keeps the file of a run's --html current.
class PageFile {
 public:
  // Nothing is done with an empty path.
  PageFile(Loop& loop, std::string path, const LaunchState& state, PageOwner owner)
      : loop_(loop), path_(std::move(path)), state_(state), owner_(std::move(owner)), writing_(loop) {}

  // After the state has taken it.
  void add(const Event& event);
  // Until the page of an ended job has been written.
  Async<> flush(Instant deadline) { return writing_.wait(deadline); }

 private:
  [[nodiscard]] bool is_ours() const;
  Async<> take_up_past();
  Async<> write_while_stale();

  Loop& loop_;
  std::string path_;
  const LaunchState& state_;
  PageOwner owner_;
  Timeline timeline_;
  std::optional<PagePast> past_;  // until it is known to be this job's
  bool has_read_past_ = false;    // since the page became ours
  Scope writing_;
  Condition ended_{loop_};
  bool is_stale_ = false;
  bool is_writing_ = false;
  bool has_warned_ = false;
};

}  // namespace gpulaunch
