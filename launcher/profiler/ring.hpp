// The memory that the NCCL profiler plugin writes in a worker, and that the agent reads.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

namespace gpulaunch::profiler {

inline constexpr const char* ring_variable = "GPULAUNCH_WATCH_RING";

enum class Operation : std::uint8_t { other, all_reduce, all_gather, reduce_scatter, broadcast, reduce, send, recv };

// Why the plugin has stopped recording.
enum class Withdrawal : std::uint8_t { none, other_nccl, communicators, cuda_graph };

struct Communicator {
  std::uint64_t hash;
  std::uint32_t size;
  std::int32_t rank;
  bool is_on_one_node;
  std::atomic<bool> is_open;
  std::atomic<bool> last_call_was_captured;
};

// Times are nanoseconds: of CLOCK_MONOTONIC, or of the GPU's own timer.
struct Entry {
  std::atomic<std::uint64_t> ticket;  // its place among all entries, from 1; 0 while it is being written
  std::uint64_t number;
  std::uint64_t bytes;
  std::int64_t enqueued;
  std::atomic<std::int64_t> gpu_start;  // 0 until its kernel runs
  std::int64_t gpu_end;
  std::atomic<std::int64_t> ended;  // 0 until its kernel has
  std::int32_t peer_offset;
  std::uint16_t communicator;
  Operation operation;
};

// All zero at first, but for what the agent sets. The plugin never waits for the agent: it writes over old entries.
struct Ring {
  static constexpr std::uint64_t expected_magic = 0x31'47'4e'49'52'4c'50'47;
  static constexpr std::size_t capacity = 16384;

  // From the agent
  std::uint64_t magic;
  std::int32_t nccl_version;  // the only one to record under; 0 for any
  std::uint32_t most_open;
  bool times_local_graphs;

  std::atomic<Withdrawal> withdrawal;
  std::atomic<std::uint8_t> has_graphs;
  std::atomic<std::uint8_t> has_wrong_times;
  std::atomic<std::uint32_t> opened;
  std::atomic<std::uint32_t> open;
  std::atomic<std::uint64_t> tickets;
  std::array<Communicator, 4096> communicators;
  std::array<Entry, capacity> entries;

  Entry& at(std::uint64_t ticket) { return entries[ticket % capacity]; }
};
static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

}  // namespace gpulaunch::profiler
