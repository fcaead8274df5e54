#include "launcher/profiler/shared_ring.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include "scripts/nccl_profiler.hpp"

namespace gpulaunch {
namespace {

using profiler::Ring;

// About 36 years, so that sums and differences of them cannot overflow.
std::int64_t bounded_time(std::int64_t nanoseconds) { return nanoseconds & ((std::int64_t{1} << 60U) - 1); }

GroupId id_of(const profiler::Communicator& communicator) {
  return {static_cast<std::uint32_t>(communicator.hash ^ (communicator.hash >> 32U)) | 1U, communicator.size};
}

}  // namespace

std::string_view name_of_operation(profiler::Operation operation) {
  constexpr std::array names{"a collective", "all_reduce", "all_gather", "reduce_scatter",
                             "broadcast",    "reduce",     "send",       "recv"};
  return names.at(static_cast<std::size_t>(operation) % names.size());
}

fs::path install_profiler(const fs::path& directory) {
  auto library = directory / "libnccl-profiler-gpulaunch.so";
  replace_file(library, embedded::nccl_profiler());
  return library;
}

void SharedRing::Unmap::operator()(Ring* ring) const { ::munmap(ring, sizeof(Ring)); }

SharedRing::SharedRing(fs::path link, const ProfilerTrial& trial, bool is_forced)
    : memory_(checked(::memfd_create("gpulaunch-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING), "shared memory")),
      variables_{{"NCCL_PROFILER_PLUGIN", trial.library}, {profiler::ring_variable, link}} {
  checked(::ftruncate(memory_.get(), sizeof(Ring)), "shared memory");
  checked(::fcntl(memory_.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW), "shared memory");
  void* address = ::mmap(nullptr, sizeof(Ring), PROT_READ | PROT_WRITE, MAP_SHARED, memory_.get(), 0);
  checked(address == MAP_FAILED ? -1 : 0, "shared memory");
  ring_.reset(static_cast<Ring*>(address));
  ring_->nccl_version = is_forced ? 0 : trial.nccl_version;
  ring_->most_open = trial.most_communicators;
  ring_->times_local_graphs = is_forced;
  ring_->magic = Ring::expected_magic;
  fs::remove(link);
  fs::create_symlink(text("/proc/{}/fd/{}", ::getpid(), memory_.get()), link);
}

std::vector<GroupId> SharedRing::groups() const {
  std::vector<GroupId> open;
  for (std::size_t slot = 0; slot < std::min<std::size_t>(ring_->opened, ring_->communicators.size()); ++slot) {
    if (const auto& communicator = ring_->communicators[slot]; communicator.is_open)
      open.push_back(id_of(communicator));
  }
  return open;
}

std::uint64_t SharedRing::oldest_ticket() const {
  return std::max<std::uint64_t>(calls(), Ring::capacity) - Ring::capacity + 1;
}

// `started` and `ended` are 0 until they have happened. The host hears of a kernel's end at once, and the GPU knows how
// long it ran.
std::optional<TimedCall> SharedRing::read(std::uint64_t ticket) const {
  const auto& entry = ring_->at(ticket);
  if (entry.ticket != ticket) return std::nullopt;
  const auto ended = bounded_time(entry.ended);
  const auto gpu_start = bounded_time(entry.gpu_start);
  TimedCall call{.group = id_of(ring_->communicators[entry.communicator % ring_->communicators.size()]),
                 .number = entry.number,
                 .bytes = entry.bytes,
                 .enqueued = bounded_time(entry.enqueued),
                 .ended = ended,
                 .peer_offset = entry.peer_offset,
                 .operation = entry.operation};
  if (gpu_start != 0) call.started = ended == 0 ? call.enqueued : ended - (bounded_time(entry.gpu_end) - gpu_start);
  std::atomic_thread_fence(std::memory_order_acquire);
  return entry.ticket == ticket ? std::optional(call) : std::nullopt;
}

NewCalls SharedRing::take_calls() {
  const auto first = std::max(taken_ + 1, oldest_ticket());
  NewCalls fresh{.follow_a_gap = first != taken_ + 1};
  // Some kernels report no times. One that a later call had passed by the last time is not waited for.
  const auto passed = last_ended_;
  bool is_held_up = false;
  taken_ = first - 1;
  for (auto ticket = first; ticket - first < Ring::capacity && ticket <= calls(); ++ticket) {
    auto call = read(ticket);
    const bool has_ended = call && call->ended != 0;
    if (has_ended) last_ended_ = ticket;
    is_held_up = is_held_up || (!has_ended && ticket > passed);
    if (is_held_up) continue;
    taken_ = ticket;
    if (has_ended) fresh.calls.push_back(*call);
  }
  return fresh;
}

std::optional<TimedCall> SharedRing::running_call() const {
  std::optional<TimedCall> found;
  const auto first = oldest_ticket();
  for (auto ticket = first; ticket - first < Ring::capacity && ticket <= calls(); ++ticket) {
    const auto call = read(ticket);
    // After an abort, its end is never reported.
    const bool is_open = ring_->communicators[ring_->at(ticket).communicator % ring_->communicators.size()].is_open;
    if (!call || !is_open || call->started == 0 || call->ended != 0) continue;
    if (!call->is_point_to_point()) return call;
    if (!found) found = call;
  }
  return found;
}

}  // namespace gpulaunch
