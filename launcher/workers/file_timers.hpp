// PyTorch's file timers: a process writes a deadline to a named pipe, and takes it back when it has met it.
#pragma once

#include <map>

#include "launcher/base/async.hpp"
#include "launcher/base/fd.hpp"
#include "launcher/base/files.hpp"

namespace gpulaunch {

inline constexpr const char* timer_file_variable = "TORCHELASTIC_TIMER_FILE";

struct FileTimer {
  pid_t pid = 0;
  std::string scope;
  int signal = 0;  // 0 asks for none
  Instant expiry;
  double seconds = 0;
};

// No I/O.
class TimerTable {
 public:
  // A line of FileTimerClient's. Any other is left out.
  void take(std::string_view request, Instant now, double seconds_since_epoch);
  [[nodiscard]] Instant next_expiry() const;
  std::optional<FileTimer> take_expired(Instant now);

 private:
  std::map<std::pair<pid_t, std::string>, FileTimer> timers_;
};

// In place of an earlier pipe, or of an empty file. Blocks. Throws std::system_error.
Fd make_timer_pipe(const fs::path& path);

class FileTimers {
 public:
  FileTimers(Loop& loop, Fd pipe) : pipe_(loop, pipe.release()), alarm_(loop) {}
  Async<FileTimer> next_expired();

 private:
  void read_requests();

  asio::posix::stream_descriptor pipe_;
  Alarm alarm_;
  std::string unread_;
  TimerTable table_;
};

}  // namespace gpulaunch
