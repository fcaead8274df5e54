#pragma once

#include <unistd.h>

#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "launcher/base/time.hpp"

namespace gpulaunch {

class Fd {
 public:
  Fd() = default;
  explicit Fd(int number) : number_(number) {}
  Fd(Fd&& other) noexcept : number_(other.release()) {}
  Fd& operator=(Fd&& other) noexcept {
    reset(other.release());
    return *this;
  }
  Fd(const Fd&) = delete;
  Fd& operator=(const Fd&) = delete;
  ~Fd() { reset(); }

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }
  int release() { return std::exchange(number_, -1); }
  void reset(int number = -1) {
    if (number_ >= 0) ::close(number_);
    number_ = number;
  }

 private:
  int number_ = -1;
};

struct Pipe {
  Fd read;
  Fd write;
};

// Returns a system call's result, or throws std::system_error with errno.
int checked(int result, const std::string& what);

Pipe make_pipe();
std::pair<Fd, Fd> make_socket_pair();
void set_nonblocking(int fd);

// False at the deadline.
bool wait_until_ready(int fd, short events, Instant deadline);
// Blocks until all is written. Returns 0, or errno.
int write_all(int fd, std::string_view bytes);

// Blocking, line-at-a-time reading, for probes.
class LineReader {
 public:
  explicit LineReader(int fd) : fd_(fd) {}
  // Nothing at the end of the input or at the deadline.
  std::optional<std::string> next(Instant deadline = never);

 private:
  int fd_;
  std::string pending_;
};

}  // namespace gpulaunch
