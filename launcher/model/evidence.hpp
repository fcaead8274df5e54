// What a job's ranks were doing when it failed, taken before they are stopped.
#pragma once

#include "launcher/base/json.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {

// An entry of PyTorch's flight recorder.
struct Collective {
  std::string group;
  std::string name;  // with its backend, as in nccl:all_reduce
  std::int64_t number = 0;
  std::string input;  // "1024 x Float"
  bool is_point_to_point = false;
  bool finished = false;

  bool operator==(const Collective&) const = default;
};
GPULAUNCH_JSON(Collective, group, name, number, input, is_point_to_point, finished)

// What the Python hook says from inside a worker.
struct HookAnswer {
  std::vector<Collective> collectives;  // the few around the first that has not finished, oldest first
  Strings groups;                       // that it is in
  int world_size = 0;                   // that the script gave its process group
  std::optional<int> other_rank;        // that the script took in place of RANK
  bool awaits_env_peers = false;        // in init_process_group, at the launcher's address
  std::string lock_file;                // that it waits for
  bool is_exiting = false;
  Strings own_address;   // what the script put in place of MASTER_ADDR and MASTER_PORT
  std::string handling;  // the exception in whose handler it is

  bool operator==(const HookAnswer&) const = default;
};
GPULAUNCH_JSON(HookAnswer, collectives, groups, world_size, other_rank, awaits_env_peers, lock_file, is_exiting,
               own_address, handling)

enum class RankState {
  running,
  stopped,
  in_kernel,  // an uninterruptible wait, in which it did not answer
  finished,   // exited with 0
  failed,
};
GPULAUNCH_JSON_ENUM(RankState, "running", "stopped", "in_kernel", "finished", "failed")

// Of one rank, or of several that are alike.
struct RankEvidence {
  std::vector<int> ranks;
  std::string host;  // of the first
  RankState state = RankState::running;
  double ended_seconds_ago = 0;
  bool is_active = false;         // it has just printed, or is on a processor
  bool lost_contact = false;      // it has raised an error of torch.distributed's, Gloo's or NCCL's
  bool timed_out = false;         // and that error was a timeout
  std::string call;               // of torch.distributed's, that it is in or gave up on
  std::string script;             // the file's name
  std::size_t script_digest = 0;  // of its content
  std::string place;              // the innermost line that is the user's own
  std::string stack;              // of the main thread, innermost last; or why there is none
  std::string loader_place;       // of its data loader's process, when it waits for that
  std::int64_t collectives_started = 0;
  HookAnswer hook;
  std::optional<double> stale_lock_seconds;  // the age of a lock file from before this attempt
};
GPULAUNCH_JSON(RankEvidence, ranks, host, state, ended_seconds_ago, is_active, lost_contact, timed_out, call, script,
               script_digest, place, stack, loader_place, collectives_started, hook, stale_lock_seconds)

// A key that the workers' store lacks.
struct AwaitedKey {
  std::string key;
  int waiting = 0;     // clients; 0 when they have timed out
  Strings set_beside;  // the last parts of keys that differ from it only there
};
GPULAUNCH_JSON(AwaitedKey, key, waiting, set_beside)

struct JobEvidence {
  int world_size = 1;
  std::vector<RankEvidence> ranks;
  Strings silent_hosts;  // that were asked, and did not answer
  std::vector<AwaitedKey> awaited_keys;
  std::string nccl_status;
};
GPULAUNCH_JSON(JobEvidence, world_size, ranks, silent_hosts, awaited_keys, nccl_status)

}  // namespace gpulaunch
