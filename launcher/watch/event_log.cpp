#include "launcher/watch/event_log.hpp"

#include <fcntl.h>

#include "launcher/base/fd.hpp"
#include "launcher/base/text.hpp"
#include "launcher/report/log.hpp"

namespace gpulaunch {

void EventLog::add(Json event) {
  constexpr std::size_t most_queued = 16U << 20U;
  if (path_.empty() || queued_.size() > most_queued) return;
  event["time"] = std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count();
  queued_ += dump_json(event) + '\n';
  if (std::exchange(idle_, false)) start(loop_, write_queued());
}

Async<> EventLog::write_queued() {
  while (!queued_.empty()) {
    const std::function<void()> write = [path = path_, lines = std::exchange(queued_, {})] {
      const Fd file(::open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
      if (const int error = file ? write_all(file.get(), lines) : errno; error != 0)
        log::warn(text("cannot write {}: {}", path, error_text(error)));
    };
    co_await run_blocking(loop_, write);
  }
  idle_ = true;
  changed_.notify();
}

}  // namespace gpulaunch
