// Python's stacks, as faulthandler and tracebacks print them.
#pragma once

#include "launcher/base/text.hpp"

namespace gpulaunch {

struct Frame {
  std::string file;
  int line = 0;
  std::string function;

  [[nodiscard]] bool is_library() const;
  [[nodiscard]] bool is_distributed() const;
};

// Innermost last.
using Frames = std::vector<Frame>;

// Nothing for a line that is no frame.
std::optional<Frame> parse_frame(std::string_view line);
// Of the last dump in faulthandler's output.
Frames main_thread_frames(std::string_view dump);
// Of the thread that crashed; or of the main thread, when that one ran no Python. Empty without a crash.
Frames crashed_frames(std::string_view dump);
// Reading a running thread's frames can crash faulthandler itself. This is the signal that it was then reporting, or 0.
int masked_signal(std::string_view dump);
// The innermost frame that is the user's own, or else the innermost.
const Frame* users_frame(const Frames& frames);

// The function of torch.distributed's in which the stack ends, as its caller named it. Empty when it ends elsewhere.
std::string distributed_call(const Frames& frames);

// `source` is the text of the user's frame, and may be empty.
std::string describe_place(const Frames& frames, std::string_view source);
std::string describe_stack(const Frames& frames, std::string_view source);

}  // namespace gpulaunch
