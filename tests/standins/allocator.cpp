// An allocator without fork handlers, for LD_PRELOAD. The child of a process with threads may make only
// async-signal-safe calls until it execs (POSIX, fork). A real one may deadlock there, and this one aborts.

#include <pthread.h>
#include <sys/single_threaded.h>

#include <cstdlib>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): glibc's own names
extern "C" void* __libc_malloc(std::size_t size);
extern "C" void __libc_free(void* block);
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace {

bool parent_has_threads = false;
bool lock_may_be_held = false;

[[gnu::constructor]] void watch_forks() {
  ::pthread_atfork([] { parent_has_threads = __libc_single_threaded == 0; }, nullptr,
                   [] { lock_may_be_held = parent_has_threads; });
}

}  // namespace

extern "C" void* malloc(std::size_t size) noexcept {
  if (lock_may_be_held) std::abort();
  return __libc_malloc(size);
}

extern "C" void free(void* ptr) noexcept {
  if (lock_may_be_held) std::abort();
  __libc_free(ptr);
}
