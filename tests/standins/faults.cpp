// Preloaded, makes one system call of gpulaunch's own processes fail as it does at a limit or on a full disk.
// FAULT_COUNTS names a zeroed file, where the calls of each kind are counted. FAULT_KIND and FAULT_AT pick the call.

#undef _FORTIFY_SOURCE

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace {

enum Kind { spawn, pipe_or_event, any_socket, thread, file_write, kinds };
constexpr std::array<int, kinds> errors{EAGAIN, EMFILE, EMFILE, EAGAIN, ENOSPC};

struct Plan {
  std::atomic<int>* counts = nullptr;
  int kind = -1;
  int at = 0;
};

Plan read_plan() {
  std::array<char, 4096> program{};
  const auto length = ::readlink("/proc/self/exe", program.data(), program.size());
  if (length < 0 || !std::string_view(program.data(), length).ends_with("/gpulaunch")) return {};
  const int file = ::openat(AT_FDCWD, std::getenv("FAULT_COUNTS"), O_RDWR);
  void* counts = ::mmap(nullptr, kinds * sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  ::close(file);
  const auto number = [](const char* name) { return static_cast<int>(std::strtol(std::getenv(name), nullptr, 10)); };
  return {static_cast<std::atomic<int>*>(counts), number("FAULT_KIND"), number("FAULT_AT")};
}

const Plan plan = read_plan();

bool fails(Kind kind) {
  if (plan.counts == nullptr || ++plan.counts[kind] != plan.at || kind != plan.kind) return false;
  errno = errors.at(kind);
  return true;
}

// The console is the test's, and is where the cause has to appear.
bool is_file(int fd) {
  struct stat status{};
  return fd > STDERR_FILENO && ::fstat(fd, &status) == 0 && S_ISREG(status.st_mode);
}

}  // namespace

#define REAL(name) reinterpret_cast<decltype(&::name)>(::dlsym(RTLD_NEXT, #name))

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

pid_t fork() noexcept { return fails(spawn) ? -1 : REAL(fork)(); }

int pipe2(int* ends, int flags) noexcept { return fails(pipe_or_event) ? -1 : REAL(pipe2)(ends, flags); }
int dup(int fd) noexcept { return fails(pipe_or_event) ? -1 : REAL(dup)(fd); }
int eventfd(unsigned count, int flags) noexcept { return fails(pipe_or_event) ? -1 : REAL(eventfd)(count, flags); }
int epoll_create1(int flags) noexcept { return fails(pipe_or_event) ? -1 : REAL(epoll_create1)(flags); }
int signalfd(int fd, const sigset_t* mask, int flags) noexcept {
  return fails(pipe_or_event) ? -1 : REAL(signalfd)(fd, mask, flags);
}
int memfd_create(const char* name, unsigned flags) noexcept {
  return fails(pipe_or_event) ? -1 : REAL(memfd_create)(name, flags);
}

int socket(int family, int type, int protocol) noexcept {
  return fails(any_socket) ? -1 : REAL(socket)(family, type, protocol);
}
int socketpair(int family, int type, int protocol, int* ends) noexcept {
  return fails(any_socket) ? -1 : REAL(socketpair)(family, type, protocol, ends);
}
int accept(int fd, sockaddr* peer, socklen_t* size) { return fails(any_socket) ? -1 : REAL(accept)(fd, peer, size); }

int pthread_create(pthread_t* id, const pthread_attr_t* attributes, void* (*work)(void*), void* argument) noexcept {
  return fails(thread) ? EAGAIN : REAL(pthread_create)(id, attributes, work, argument);
}

int open(const char* path, int flags, ...) {
  va_list rest;
  va_start(rest, flags);
  const auto mode = (flags & O_CREAT) != 0 ? va_arg(rest, mode_t) : 0;
  va_end(rest);
  return (flags & O_CREAT) != 0 && fails(file_write) ? -1 : ::openat(AT_FDCWD, path, flags, mode);
}
ssize_t write(int fd, const void* bytes, size_t size) {
  static const auto real = REAL(write);
  return plan.counts != nullptr && is_file(fd) && fails(file_write) ? -1 : real(fd, bytes, size);
}
int mkdir(const char* path, mode_t mode) noexcept { return fails(file_write) ? -1 : REAL(mkdir)(path, mode); }
int rename(const char* from, const char* to) noexcept { return fails(file_write) ? -1 : REAL(rename)(from, to); }
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
