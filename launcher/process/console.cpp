#include "launcher/process/console.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <mutex>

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

bool streams_share_a_destination() {
  struct stat out{};
  struct stat err{};
  return ::fstat(STDOUT_FILENO, &out) == 0 && ::fstat(STDERR_FILENO, &err) == 0 && out.st_dev == err.st_dev &&
         out.st_ino == err.st_ino;
}

}  // namespace

struct Console::Shared {
  struct Destination {
    SharedMutex turn;
    Cursor cursor;
    bool has_failed = false;
  };
  std::array<Destination, 2> destinations;
  std::atomic<std::uint64_t> writers{0};
  std::atomic<bool> report_claimed{false};
};

int descriptor_of(Stream stream) { return stream == Stream::out ? STDOUT_FILENO : STDERR_FILENO; }

Console::Console() : one_destination_(streams_share_a_destination()) {
  void* memory = ::mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  checked(memory == MAP_FAILED ? -1 : 0, "mmap");
  shared_.reset(new (memory) Shared, [](Shared* shared) { ::munmap(shared, sizeof(Shared)); });
}

LineWriter Console::make_writer(std::string prefix) { return {++shared_->writers, std::move(prefix)}; }

int Console::write(Stream stream, LineWriter& writer, std::string_view content) {
  auto& destination = shared_->destinations.at(one_destination_ ? 0 : static_cast<std::size_t>(stream));
  const std::scoped_lock turn(destination.turn);
  const int error = write_all(descriptor_of(stream), writer.render(content, destination.cursor));
  return error != 0 && !std::exchange(destination.has_failed, true) ? error : 0;
}

bool Console::claim_final_report() { return !shared_->report_claimed.exchange(true); }

}  // namespace gpulaunch
