#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "launcher/base/fd.hpp"
#include "launcher/process/console.hpp"
#include "launcher/process/log_file.hpp"

namespace gpulaunch {

// The end of a stream, kept for the failure report. Safe to share between threads.
class Tail {
 public:
  void add(std::string_view bytes);
  [[nodiscard]] std::string get() const;

 private:
  mutable std::mutex mutex_;
  std::string bytes_;
};

// One stream of one worker, and where it goes.
struct OutputSource {
  Fd from;
  bool to_console = true;
  std::string prefix;
  std::optional<LogFile> file;
  std::optional<LineFilter> filter;
  std::shared_ptr<Tail> tail;
  std::shared_ptr<std::atomic<std::uint64_t>> bytes_seen;
  std::string read_ahead;
};

// Copies workers' output to one console stream and their files, on a thread of its own. When a reader is slow this
// thread blocks, the pipes fill and the workers wait, while the agent goes on. No member function blocks.
class OutputPump {
 public:
  OutputPump(Console& console, Stream stream);
  OutputPump(const OutputPump&) = delete;
  OutputPump& operator=(const OutputPump&) = delete;
  ~OutputPump();

  void add(OutputSource source);
  // The launcher's own lines, after whatever the workers have written so far.
  void say(std::string lines);
  // Calls back, on the pump's thread, when all that was written or said before has gone out.
  void after_draining(std::function<void()> callback);
  // Whether a write has been waiting for the reader for some time.
  [[nodiscard]] bool is_blocked() const;
  // Empties and closes the pipes that a blocked pump has not come to, so that restarts do not use up descriptors.
  void read_ahead();

 private:
  struct Feed {
    OutputSource source;
    LineWriter writer;
    LineBuffer buffer;
    Instant last_read;
    Duration held_for{};  // time spent waiting for the rest of the held line
  };

  void request(std::function<void()> work);
  void run();
  void wait_and_copy();
  bool copy(Feed& feed);
  void pass_on(Feed& feed, std::string_view bytes);
  void drain();
  void show(LineWriter& writer, std::string_view content);

  Console& console_;
  Stream stream_;
  LineWriter own_writer_;
  Fd wakeup_;
  std::list<Feed> feeds_;
  std::vector<char> chunk_;
  bool running_ = true;

  std::mutex mutex_;
  std::vector<std::function<void()>> requests_;
  std::list<OutputSource> added_;
  std::size_t unsaid_bytes_ = 0;
  std::atomic<Instant> writing_since_{never};
  std::thread thread_;
};

// A pipe or, when `like_terminal` is one, a pseudo-terminal of its size, so that the worker still draws for a screen.
Pipe make_output_pipe(std::optional<Stream> like_terminal);

}  // namespace gpulaunch
