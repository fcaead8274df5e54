#include "launcher/process/console.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <climits>
#include <mutex>

#include "launcher/base/environment.hpp"
#include "launcher/base/fd.hpp"

namespace gpulaunch {

// Works across processes, and survives its holder being killed.
class SharedMutex {
 public:
  SharedMutex() {
    pthread_mutexattr_t attributes;
    ::pthread_mutexattr_init(&attributes);
    ::pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    ::pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    ::pthread_mutex_init(&mutex_, &attributes);
    ::pthread_mutexattr_destroy(&attributes);
  }
  void lock() {
    if (::pthread_mutex_lock(&mutex_) == EOWNERDEAD) ::pthread_mutex_consistent(&mutex_);
  }
  void unlock() { ::pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t mutex_{};
};

namespace {

// A pipe keeps a write whole only up to PIPE_BUF, and launchers that know nothing of each other may share one.
int write_whole_lines(int fd, std::string_view bytes) {
  struct stat status{};
  if (bytes.size() <= PIPE_BUF || ::fstat(fd, &status) != 0 || !S_ISFIFO(status.st_mode)) return write_all(fd, bytes);
  while (!bytes.empty()) {
    const auto fitting = bytes.rfind('\n', PIPE_BUF - 1);
    const auto piece =
        bytes.substr(0, std::min(fitting != std::string_view::npos ? fitting : bytes.find('\n'), bytes.size() - 1) + 1);
    if (const int error = write_all(fd, piece); error != 0) return error;
    bytes.remove_prefix(piece.size());
  }
  return 0;
}

}  // namespace

struct Console::Shared {
  struct Destination {
    SharedMutex turn;
    Cursor cursor;
    std::atomic<bool> has_failed = false;
  };
  std::array<Destination, 2> destinations;
  std::atomic<std::uint64_t> writers{0};
  std::atomic<bool> report_claimed{false};
};

int descriptor_of(Stream stream) { return stream == Stream::out ? STDOUT_FILENO : STDERR_FILENO; }

std::string destination_id(Stream stream) {
  struct stat status{};
  ::fstat(descriptor_of(stream), &status);
  return text("{} {} {}", machine_id(), status.st_dev, status.st_ino);
}

Console::Console() : one_destination_(destination_id(Stream::out) == destination_id(Stream::err)) {
  void* memory = ::mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  checked(memory == MAP_FAILED ? -1 : 0, "mmap");
  shared_.reset(new (memory) Shared, [](Shared* shared) { ::munmap(shared, sizeof(Shared)); });
}

LineWriter Console::make_writer(std::string prefix) { return {++shared_->writers, std::move(prefix)}; }

int Console::write(Stream stream, LineWriter& writer, std::string_view content) {
  auto& destination = shared_->destinations.at(one_destination_ ? 0 : static_cast<std::size_t>(stream));
  const std::scoped_lock turn(destination.turn);
  const int error = write_whole_lines(descriptor_of(stream), writer.render(content, destination.cursor));
  return error != 0 && !destination.has_failed.exchange(true) ? error : 0;
}

bool Console::has_failed(Stream stream) const {
  return shared_->destinations.at(one_destination_ ? 0 : static_cast<std::size_t>(stream)).has_failed;
}

bool Console::claim_final_report() { return !shared_->report_claimed.exchange(true); }

}  // namespace gpulaunch
