// How several processes' output becomes one readable stream. No I/O.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace gpulaunch {

// Holds back the unfinished end of a stream, so that whole lines go out together.
class LineBuffer {
 public:
  // A longer line goes out in parts.
  static constexpr std::size_t max_line = 1U << 20U;

  // Returns what may be shown now: up to the last newline or carriage return.
  std::string feed(std::string_view bytes);
  std::string flush();
  [[nodiscard]] bool empty() const { return held_.empty(); }

 private:
  std::string held_;
};

// Where one destination's cursor is. Shared by all that write there.
struct Cursor {
  std::uint64_t open_line_of = 0;  // the writer whose line is unfinished, or 0
};

// One source's place in a destination.
class LineWriter {
 public:
  LineWriter(std::uint64_t id, std::string prefix) : id_(id), prefix_(std::move(prefix)) {}
  // The bytes to write for `content`. Another writer's unfinished line is ended first, so two never share a line.
  std::string render(std::string_view content, Cursor& cursor);

 private:
  std::uint64_t id_;
  std::string prefix_;
  char last_ = '\n';
};

}  // namespace gpulaunch
