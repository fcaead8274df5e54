// The launcher's side of the NCCL profiler plugin.
#pragma once

#include <memory>

#include "launcher/base/fd.hpp"
#include "launcher/base/files.hpp"
#include "launcher/model/activity.hpp"
#include "launcher/profiler/ring.hpp"

namespace gpulaunch {

// One collective, send or receive of a rank's. Its times are nanoseconds of one clock, whichever.
struct TimedCall {
  GroupId group;
  std::uint64_t number = 0;
  std::uint64_t bytes = 0;
  std::int64_t enqueued = 0;
  std::int64_t started = 0;
  std::int64_t ended = 0;
  std::int32_t peer_offset = 0;
  profiler::Operation operation = profiler::Operation::other;

  [[nodiscard]] bool is_point_to_point() const { return operation >= profiler::Operation::send; }
};

struct NewCalls {
  std::vector<TimedCall> calls;  // in the order in which they were enqueued
  bool follow_a_gap = false;
};

// As torch.distributed names it.
std::string_view name_of_operation(profiler::Operation operation);
// Writes the plugin there. Throws std::system_error.
fs::path install_profiler(const fs::path& directory);

// A ring in anonymous memory, which takes no room in /dev/shm and cannot be cut short under its writer. Nothing that
// is read from it is trusted.
class SharedRing {
 public:
  // Other processes of this user's reach it through `link`. Throws std::system_error.
  SharedRing(fs::path link, const ProfilerTrial& trial, bool is_forced);

  // What makes NCCL load the plugin, and the plugin find this ring.
  [[nodiscard]] const Environment& variables() const { return variables_; }
  [[nodiscard]] std::uint64_t calls() const { return ring_->tickets; }
  [[nodiscard]] profiler::Withdrawal withdrawal() const { return ring_->withdrawal; }
  [[nodiscard]] bool has_graphs() const { return ring_->has_graphs != 0; }
  // Its calls are still counted right.
  [[nodiscard]] bool has_wrong_times() const { return ring_->has_wrong_times != 0; }
  [[nodiscard]] std::vector<GroupId> groups() const;
  // Those that have ended since the last time.
  NewCalls take_calls();
  [[nodiscard]] bool has_unfinished_call() const { return ring_->at(calls()).ended == 0; }
  // The oldest whose kernel runs; a collective before a send or a receive.
  [[nodiscard]] std::optional<TimedCall> running_call() const;

 private:
  struct Unmap {
    void operator()(profiler::Ring* ring) const;
  };

  [[nodiscard]] std::optional<TimedCall> read(std::uint64_t ticket) const;
  [[nodiscard]] std::uint64_t oldest_ticket() const;

  Fd memory_;
  std::unique_ptr<profiler::Ring, Unmap> ring_;
  Environment variables_;
  std::uint64_t taken_ = 0;
  std::uint64_t last_ended_ = 0;
};

}  // namespace gpulaunch
