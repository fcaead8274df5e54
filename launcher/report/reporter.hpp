#pragma once

#include "launcher/process/outputs.hpp"
#include "launcher/report/event_log.hpp"
#include "launcher/report/page_file.hpp"

namespace gpulaunch {

// Takes a node's events, and does the I/O of their views: the console, and the files that the user asked for.
class Reporter {
 public:
  Reporter(Loop& loop, Outputs& outputs, const ReportSettings& settings, const Environment& env, LaunchState state);

  void publish(const Event& event);
  // Called after the state has taken it.
  void on_event(std::function<void(const Event&)> callback) { on_event_ = std::move(callback); }
  [[nodiscard]] const LaunchState& state() const { return state_; }

  // What doctor and env print, once they have ended.
  void print_result();
  // Writes --report, --html, --events and, after a failure, the launcher's own TORCHELASTIC_ERROR_FILE.
  Async<> write_files();
  // Whether the last write_files failed to write one.
  [[nodiscard]] bool lost_a_file() const { return lost_a_file_; }

 private:
  Loop& loop_;
  Outputs& outputs_;
  const ReportSettings& settings_;
  const Environment& env_;
  LaunchState state_;
  EventLog events_;
  PageFile page_;
  std::function<void(const Event&)> on_event_ = [](const Event&) {};
  bool lost_a_file_ = false;
};

}  // namespace gpulaunch
