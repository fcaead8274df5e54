// The library that NCCL loads. It needs only libc. Past `init` it takes no lock and makes no allocation or system call,
// and its handles are numbers, so that no event can outlive what it points to. Every function returns success: after
// an error, some NCCLs release a plugin twice.

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <ctime>

#include "launcher/profiler/nccl_interface.hpp"
#include "launcher/profiler/ring.hpp"

namespace gpulaunch::profiler {
namespace {

// Set in the handle of a call that a CUDA graph captures, and of its group.
constexpr std::intptr_t captured_bit = 1;

// NOLINTBEGIN(cppcoreguidelines-avoid-non-const-global-variables): NCCL passes no context with a handle
Ring* mapped = nullptr;
std::atomic<int*> event_mask = nullptr;
pthread_once_t mapping = PTHREAD_ONCE_INIT;
// NOLINTEND(cppcoreguidelines-avoid-non-const-global-variables)

void map_ring() {
  const char* path = std::getenv(ring_variable);
  struct stat file{};
  if (path == nullptr || ::stat(path, &file) != 0 || file.st_size != sizeof(Ring)) return;
  const int descriptor = ::open(path, O_RDWR | O_CLOEXEC);
  void* memory = ::mmap(nullptr, sizeof(Ring), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, descriptor, 0);
  ::close(descriptor);
  if (memory != MAP_FAILED && static_cast<Ring*>(memory)->magic == Ring::expected_magic)
    mapped = static_cast<Ring*>(memory);
}

// The script may have loaded another NCCL than the one that the launch tried.
int version_of_caller(void* logger) {
  Dl_info caller{};
  void* library = ::dladdr(logger, &caller) != 0 ? ::dlopen(caller.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  if (library == nullptr) return 0;
  int version = 0;
  if (void* ask = ::dlsym(library, "ncclGetVersion")) reinterpret_cast<int (*)(int*)>(ask)(&version);
  ::dlclose(library);
  return version;
}

void withdraw(Withdrawal why) {
  mapped->withdrawal = why;
  std::atomic_ref(*event_mask.load()).store(0);
}

int init_v5(void** context, std::uint64_t hash, int* mask, const char* /*name*/, int nodes, int ranks, int rank,
            void* logger) {
  *context = nullptr;
  ::pthread_once(&mapping, map_ring);
  if (mapped == nullptr || mapped->withdrawal != Withdrawal::none) return 0;
  event_mask = mask;
  const auto slot = mapped->opened++;
  if (mapped->nccl_version != 0 && version_of_caller(logger) != mapped->nccl_version) {
    withdraw(Withdrawal::other_nccl);
  } else if (slot >= mapped->communicators.size() || ++mapped->open > mapped->most_open) {
    withdraw(Withdrawal::communicators);
  } else {
    auto& communicator = mapped->communicators[slot];
    communicator.hash = hash;
    communicator.size = ranks;
    communicator.rank = rank;
    communicator.is_on_one_node = nodes == 1;
    communicator.is_open = true;
    *context = &communicator;
    std::atomic_ref(*mask).store(collective_event | transfer_event | kernel_event);
    // Another thread may have withdrawn meanwhile.
    if (const Withdrawal why = mapped->withdrawal; why != Withdrawal::none) withdraw(why);
  }
  return 0;
}

int init_v4(void** context, int* mask, const char* name, std::uint64_t hash, int nodes, int ranks, int rank,
            void* logger) {
  return init_v5(context, hash, mask, name, nodes, ranks, rank, logger);
}

int finalize(void* context) {
  if (context != nullptr && static_cast<Communicator*>(context)->is_open.exchange(false)) --mapped->open;
  return 0;
}

std::int64_t host_time() {
  timespec now{};
  ::clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

Operation operation_of(const char* function) {
  // In the order of Operation.
  constexpr std::array names{"", "AllReduce", "AllGather", "ReduceScatter", "Broadcast", "Reduce", "Send", "Recv"};
  for (std::size_t place = 0; function != nullptr && place < names.size(); ++place) {
    if (std::strcmp(function, names[place]) == 0) return static_cast<Operation>(place);
  }
  return Operation::other;
}

// The first number in "ncclBfloat16" or "ncclFloat8e4m3" is its bits.
std::uint64_t bytes_of(std::size_t count, const char* datatype) {
  const char* bits = datatype != nullptr ? std::strpbrk(datatype, "123456789") : nullptr;
  return bits != nullptr ? count * (std::strtoul(bits, nullptr, 10) / 8) : count;
}

std::uint64_t enter(const Communicator& communicator, const char* function, std::uint64_t bytes, std::uint64_t number,
                    int peer, const void* parent) {
  const auto ticket = ++mapped->tickets;
  auto& entry = mapped->at(ticket);
  entry.ticket.store(0, std::memory_order_relaxed);
  // On Arm, a reader could otherwise see new fields under the old ticket.
  std::atomic_thread_fence(std::memory_order_release);
  entry.gpu_start.store(0, std::memory_order_relaxed);
  entry.ended.store(0, std::memory_order_relaxed);
  entry.number = number;
  entry.bytes = bytes;
  // Version 4 has no event for the call itself, and gives the group.
  const auto called = reinterpret_cast<std::intptr_t>(parent);
  entry.enqueued = called > 0 ? called : host_time();
  // NCCL finds a kernel's times by counting kernels, and miscounts for good once it launches a call of another kind
  // than the communicator's last: captured, or not. It then gives other kernels' times (SaveProxyProfiler, proxy.cc).
  if (called > 0 && ((called & captured_bit) != 0) != communicator.last_call_was_captured) mapped->has_wrong_times = 1;
  entry.peer_offset = peer - communicator.rank;
  entry.communicator = &communicator - mapped->communicators.data();
  entry.operation = operation_of(function);
  entry.ticket.store(ticket, std::memory_order_release);
  return ticket;
}

// Null once a later entry has taken its place.
Entry* entry_of(void* handle) {
  const auto ticket = reinterpret_cast<std::uintptr_t>(handle);
  return ticket != 0 && mapped->at(ticket).ticket == ticket ? &mapped->at(ticket) : nullptr;
}

// A kernel has an event for each channel. The first stands for all, and the others get no handle.
bool start_kernel(void* collective, std::uint64_t start) {
  auto* entry = entry_of(collective);
  std::int64_t unstarted = 0;
  return entry != nullptr && entry->gpu_start.compare_exchange_strong(unstarted, static_cast<std::int64_t>(start));
}

template <class Type>
int start_event(void* context, void** handle, const Descriptor<Type>* event) {
  *handle = nullptr;
  if (context == nullptr) return 0;
  auto& communicator = *static_cast<Communicator*>(context);
  const std::uint64_t type = event->type;
  std::uintptr_t ticket = 0;
  if (type == collective_event) {
    const auto& call = event->collective;
    ticket = enter(communicator, call.function, bytes_of(call.count, call.datatype), call.number + 1, communicator.rank,
                   event->parent);
  } else if (type == transfer_event) {
    const auto& call = event->transfer;
    ticket = enter(communicator, call.function, bytes_of(call.count, call.datatype), 0, call.peer, event->parent);
  } else if (type == kernel_event && start_kernel(event->parent, event->kernel.start)) {
    ticket = reinterpret_cast<std::uintptr_t>(event->parent);
  } else if (type == collective_call_event || type == transfer_call_event) {
    const auto captured = reinterpret_cast<std::intptr_t>(event->parent) & captured_bit;
    communicator.last_call_was_captured = captured != 0;
    // NCCL may report the collective later, from a callback on its stream. This handle comes back as its parent.
    ticket = (host_time() & ~captured_bit) | captured;
  } else if (type == group_event) {
    // Without one, 2.27 reports no collective, and a graph's replays are not counted.
    ticket = UINTPTR_MAX;
  } else if (type == group_call_event && event->is_captured) {
    ticket = captured_bit;
    mapped->has_graphs = 1;
    // Timing would add a host callback to each collective of the graph. Across nodes, they have one anyway.
    if (communicator.is_on_one_node && !mapped->times_local_graphs) withdraw(Withdrawal::cuda_graph);
  }
  *handle = reinterpret_cast<void*>(ticket);  // NOLINT(performance-no-int-to-ptr)
  return 0;
}

// A collective stops when it is enqueued, which says nothing.
int stop_event(void* /*handle*/) { return 0; }

int record_state(void* handle, int state, const std::uint64_t* time) {
  if (auto* entry = state == kernel_has_ended && time != nullptr ? entry_of(handle) : nullptr) {
    entry->gpu_end = static_cast<std::int64_t>(*time);
    entry->ended.store(host_time(), std::memory_order_release);
  }
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" const InterfaceV4 ncclProfiler_v4{"gpulaunch", init_v4, start_event, stop_event, record_state, finalize};
extern "C" const InterfaceV5 ncclProfiler_v5{"gpulaunch", init_v5, start_event, stop_event, record_state, finalize};
// NOLINTEND(readability-identifier-naming)

}  // namespace gpulaunch::profiler
