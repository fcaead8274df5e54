#pragma once

#include "launcher/base/async.hpp"
#include "launcher/base/log.hpp"
#include "launcher/model/settings.hpp"

namespace gpulaunch {

// Says what is being waited for, ever more rarely, for as long as it lives. With no text, says nothing.
class Reminder {
 public:
  Reminder(Loop& loop, std::string what, const CheckSettings& settings) : what_(std::move(what)), alarm_(loop) {
    if (!what_.empty()) remind_after(from_seconds(settings.timeout_seconds / 4));
  }

 private:
  void remind_after(Duration time) {
    alarm_.set(since_ + time, [this, time] {
      log::info(text("waiting, {:.0f} s so far: {}", to_seconds(time), what_));
      remind_after(2 * time);
    });
  }

  std::string what_;
  Instant since_ = Clock::now();
  Alarm alarm_;
};

}  // namespace gpulaunch
