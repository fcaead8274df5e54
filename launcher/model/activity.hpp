// What the ranks of a running job are doing.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>

#include "launcher/base/json.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {

// Where a rank's figures come from.
enum class WatchSource : std::uint8_t { none, python_hook, nccl_profiler };
GPULAUNCH_JSON_ENUM(WatchSource, "none", "python_hook", "nccl_profiler")

enum class Doing : std::uint8_t { working, in_collective, in_send_or_receive, finished, failed };

// A process group or a communicator. Its id is the same on all its ranks, and 0 when it is not known.
struct GroupId {
  std::uint32_t id = 0;
  std::uint32_t size = 0;

  bool operator==(const GroupId&) const = default;
};

// A rank's recent steps, in microseconds. Its work is the part of a step that it spends outside collectives.
struct Pace {
  std::uint32_t steps = 0;    // 0 when it has no regular ones
  std::uint32_t pattern = 0;  // equal for ranks that make the same calls in a step
  std::uint32_t step = 0;
  std::uint32_t least_work = 0;  // but for a few steps
  std::uint32_t usual_work = 0;
  std::uint32_t most_work = 0;  // but for a few steps
  std::uint32_t gpu_work = 0;   // after the host had enqueued the next collective
  std::uint32_t spread = 0;     // between least and most, at its widest in the last windows

  bool operator==(const Pace&) const = default;
};

// One for each worker goes into every heartbeat, as it lies in memory: a large job has too many for JSON.
struct RankSummary {
  static constexpr std::size_t most_groups = 12;

  std::uint64_t memory_bytes = 0;
  std::uint64_t collectives = 0;
  std::uint64_t awaited_number = 0;  // of the call that it waits in; 0 when unknown
  GroupId awaited_group;
  std::array<char, 34> awaited_name{};
  std::uint8_t gpu_rivals = 0;                // other ranks that take turns on its GPU
  std::uint8_t wait_has_two_witnesses = 0;    // a recorder, and the profiler or the stack
  std::array<GroupId, most_groups> groups{};  // those of its steps first
  Pace pace;
  std::int32_t rank = 0;
  std::int32_t pid = 0;
  std::uint32_t still_seconds = 0;  // since it last began or ended a collective
  std::uint16_t cpu_percent = 0;
  std::uint16_t cpu_wait_permille = 0;  // for which its main thread could have run, and had no processor
  std::uint8_t step_groups = 0;         // how many of `groups` its steps reduce or gather over
  Doing doing = Doing::working;
  WatchSource source = WatchSource::none;
  std::uint8_t has_graphs = 0;  // of whose launches on the host NCCL knows nothing

  [[nodiscard]] bool waits() const { return doing == Doing::in_collective || doing == Doing::in_send_or_receive; }
  [[nodiscard]] bool has_ended() const { return doing >= Doing::finished; }
  bool operator==(const RankSummary&) const = default;
};
static_assert(std::has_unique_object_representations_v<RankSummary>);

// The same for people and programs: gpulaunch status, the metrics and the page.
struct RankView {
  int rank = 0;
  int pid = 0;
  std::string state;  // "running", "slow", "waiting", "finished" or "failed"
  WatchSource source = WatchSource::none;
  std::uint64_t memory_bytes = 0;
  std::uint64_t collectives = 0;
  double idle_seconds = 0;
  std::string waits_in;
  std::optional<double> step_seconds;
  std::optional<double> late_seconds;  // in each step, where it has peers to compare with
};
GPULAUNCH_JSON(RankView, rank, pid, state, source, memory_bytes, collectives, idle_seconds, waits_in, step_seconds,
               late_seconds)

// What a plugin's monitor last saw of one GPU, or of the node.
struct Reading {
  std::string gpu;  // its UUID; empty for the node
  std::string text;
};
GPULAUNCH_JSON(Reading, gpu, text)

// Whether the workers get our NCCL profiler plugin, as the launch's own collective found.
struct ProfilerTrial {
  std::string library;   // empty when they do not
  std::string obstacle;  // why not
  int nccl_version = 0;
  int most_communicators = 0;  // that /dev/shm has room for, in each worker
  bool has_failed = false;     // the collective, with the plugin loaded
};
GPULAUNCH_JSON(ProfilerTrial, library, obstacle, nccl_version, most_communicators, has_failed)

}  // namespace gpulaunch
