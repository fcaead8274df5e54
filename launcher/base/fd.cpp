#include "launcher/base/fd.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <system_error>

namespace gpulaunch {

int checked(int result, const std::string& what) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), what);
  return result;
}

Pipe make_pipe() {
  std::array<int, 2> ends{};
  checked(::pipe2(ends.data(), O_CLOEXEC), "cannot make a pipe");
  return {Fd(ends[0]), Fd(ends[1])};
}

std::pair<Fd, Fd> make_socket_pair() {
  std::array<int, 2> ends{};
  checked(::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "cannot make a socket pair");
  return {Fd(ends[0]), Fd(ends[1])};
}

void set_nonblocking(int fd) { checked(::fcntl(fd, F_SETFL, ::fcntl(fd, F_GETFL) | O_NONBLOCK), "fcntl"); }

bool wait_until_ready(int fd, short events, Instant deadline) {
  pollfd watched{fd, events, 0};
  return TEMP_FAILURE_RETRY(::poll(&watched, 1, poll_timeout(deadline))) > 0;
}

int write_all(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const auto written = TEMP_FAILURE_RETRY(::write(fd, bytes.data(), bytes.size()));
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno == EAGAIN) {
      wait_until_ready(fd, POLLOUT, never);
    } else {
      return errno;
    }
  }
  return 0;
}

std::optional<std::string> LineReader::next(Instant deadline) {
  std::size_t searched = 0;
  while (pending_.find('\n', searched) == std::string::npos) {
    searched = pending_.size();
    if (!wait_until_ready(fd_, POLLIN, deadline)) return std::nullopt;
    std::array<char, 16384> chunk{};
    const auto got = TEMP_FAILURE_RETRY(::read(fd_, chunk.data(), chunk.size()));
    if (got <= 0) return std::nullopt;
    pending_.append(chunk.data(), got);
  }
  auto line = pending_.substr(0, pending_.find('\n', searched));
  pending_.erase(0, line.size() + 1);
  return line;
}

}  // namespace gpulaunch
