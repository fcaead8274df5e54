#include "launcher/diagnosis/waits.hpp"

#include <map>
#include <set>

#include "launcher/base/ranges.hpp"
#include "launcher/diagnosis/lost_contact.hpp"
#include "launcher/diagnosis/ranks.hpp"

namespace gpulaunch {
namespace {

constexpr const char* same_order_cure =
    "every rank must make the same collectives in the same order. Look for one under an `if` on the rank or the data, "
    "and for a number of steps that differs";
constexpr const char* world_size_cure =
    "leave world_size and rank out of init_process_group, or take WORLD_SIZE and RANK";
constexpr const char* lock_cure = "delete it, if no build or download is running";

using Ranks = std::vector<const RankEvidence*>;

struct Case {
  const Failure& failure;
  const JobEvidence& evidence;

  template <class Condition>
  [[nodiscard]] Ranks ranks_where(Condition condition) const {
    Ranks found;
    for (const auto& rank : evidence.ranks) {
      if (condition(rank)) found.push_back(&rank);
    }
    return found;
  }

  // Gloo closes its connections as it times out, so the rank that only saw that may be the first to exit.
  [[nodiscard]] bool timed_out() const {
    return failure.kind == FailureKind::hang ||
           is_timeout(failure.exception.empty() ? failure.output : failure.exception) ||
           is_nccl_timeout(failure.output) || std::ranges::any_of(evidence.ranks, &RankEvidence::timed_out);
  }
};

std::vector<int> numbers_of(const Ranks& ranks) {
  std::vector<int> numbers;
  for (const auto* rank : ranks) append(numbers, rank->ranks);
  std::ranges::sort(numbers);
  return numbers;
}

std::string names_of(const Ranks& ranks) { return name_ranks(numbers_of(ranks)); }

Diagnosis blaming(const Ranks& ranks, Diagnosis diagnosis) {
  diagnosis.ranks = numbers_of(ranks);
  diagnosis.host = std::ranges::min(ranks, {}, [](const RankEvidence* rank) { return rank->ranks.front(); })->host;
  return diagnosis;
}

std::string describe_world_size(const RankEvidence& rank, int world_size) {
  return text("the script waits for {} ranks, and the job has {}", rank.hook.world_size, world_size);
}

std::string describe_lock(const RankEvidence& rank) {
  return text("the lock file {} on {}, which is {} old and was there before the workers started", rank.hook.lock_file,
              rank.host, describe_age(rank.stale_lock_seconds.value_or(0)));
}

std::optional<Diagnosis> wrong_world_size(const Case& job) {
  const int size = job.evidence.world_size;
  const auto wrong = job.ranks_where([&](const RankEvidence& rank) { return rank.hook.world_size > size; });
  // A group that has finished a collective had all its ranks, wherever they ran.
  if (wrong.empty() || find_by(wrong.front()->hook.collectives, &Collective::finished, true) != nullptr) return {};
  return Diagnosis{"ranks.world_size", Confidence::certain, describe_world_size(*wrong.front(), size), world_size_cure};
}

std::optional<Diagnosis> repeated_rank(const Case& job) {
  std::map<int, std::vector<int>> takers;
  for (const auto& rank : job.evidence.ranks) {
    if (rank.hook.world_size != job.evidence.world_size) continue;
    for (const int own : rank.ranks) takers[rank.hook.other_rank.value_or(own)].push_back(own);
  }
  for (const auto& [taken, ranks] : takers) {
    if (ranks.size() < 2) continue;
    return Diagnosis{"ranks.repeated", Confidence::certain,
                     text("{} each joined the process group as rank {}", name_ranks(ranks), taken),
                     "give init_process_group RANK, and not LOCAL_RANK or a fixed number; or leave rank out"};
  }
  return {};
}

std::optional<Diagnosis> own_address(const Case& job) {
  const auto lost = job.ranks_where([](const RankEvidence& rank) {
    return !rank.hook.own_address.empty() && rank.hook.collectives.empty() && waits_for_peers(rank);
  });
  // Ranks that meet at the script's address may still wait for one that is late.
  if (lost.empty() || !job.ranks_where(std::not_fn(waits_for_peers)).empty()) return {};
  return Diagnosis{
      "ranks.own_address", Confidence::likely,
      text("the ranks did not meet, as the script chose an address of its own: on {}, {}",
           name_ranks(lost.front()->ranks), join(lost.front()->hook.own_address, " and ")),
      "leave MASTER_ADDR and MASTER_PORT as gpulaunch sets them, and give init_process_group no init_method"};
}

// A handler that saves a checkpoint calls collectives, and the error itself is never printed.
std::optional<Diagnosis> caught_error(const Case& job) {
  const auto handling = job.ranks_where([](const RankEvidence& rank) {
    return !rank.hook.handling.empty() && !is_about_communication(rank.hook.handling);
  });
  if (handling.empty() || std::ssize(numbers_of(handling)) == job.evidence.world_size) return {};
  return blaming(handling,
                 {"ranks.caught_error", Confidence::likely,
                  text("{} left the others, to handle {}", names_of(handling), handling.front()->hook.handling),
                  "mend that error. A handler that only some ranks reach must raise again, and make no collective"});
}

std::optional<Diagnosis> stale_lock(const Case& job) {
  const auto held = job.ranks_where([](const RankEvidence& rank) { return rank.stale_lock_seconds.has_value(); });
  if (held.empty()) return {};
  return blaming(held, {"ranks.stale_lock", Confidence::likely,
                        text("{} waited for {}", names_of(held), describe_lock(*held.front())), lock_cure});
}

// Others, such as all_to_all and gather, may differ from rank to rank.
bool needs_equal_inputs(const Collective& collective) {
  const auto name = collective.name.substr(collective.name.find(':') + 1);
  return collective.name == "gloo:all_gather" ||
         has(std::array{"all_reduce", "broadcast", "reduce", "_all_gather_base", "_reduce_scatter_base"}, name);
}

std::optional<Diagnosis> different_collectives(const Case& job) {
  // Each backend of a group counts for itself.
  using Slot = std::tuple<std::int64_t, std::string, std::string>;
  std::map<Slot, std::map<std::string, Ranks>> calls;
  for (const auto& rank : job.evidence.ranks) {
    for (auto call : rank.hook.collectives) {
      if (call.is_point_to_point) continue;
      if (!needs_equal_inputs(call)) call.input.clear();
      add_once(calls[{call.number, call.group, call.name.substr(0, call.name.find(':'))}][describe_collective(call)],
               &rank);
    }
  }
  for (const auto& [slot, versions] : calls) {
    if (versions.size() < 2) continue;
    auto sides = collect(versions, [](const auto& version) { return std::pair(numbers_of(version.second), &version); });
    std::ranges::stable_sort(sides, {},
                             [](const auto& side) { return std::pair(side.first.size(), side.first.front()); });
    const auto called = collect(
        sides, [](const auto& side) { return text("{} called {}", name_ranks(side.first), side.second->first); });
    const auto kind = [](const auto& side) { return side.second->first.substr(0, side.second->first.find(' ')); };
    const Diagnosis diagnosis{
        "ranks.different_collectives", Confidence::certain,
        "the ranks disagree about a collective: " + abbreviate(called, 3),
        kind(sides[0]) != kind(sides[1])
            ? same_order_cure
            : "every rank must pass the same size and type to a collective, and make the same ones in the same order"};
    return sides[0].first.size() < sides[1].first.size() ? blaming(sides[0].second->second, diagnosis) : diagnosis;
  }
  return {};
}

// Ranks that wait for nobody, though others may wait for them. In a chain of waits, only its head is among these.
Ranks awaited_ranks(const Case& job) {
  std::set<std::string> groups;
  for (const auto* rank : job.ranks_where(waits_for_peers)) {
    const auto* collective = current_collective(*rank);
    groups.insert(collective != nullptr && (!collective->finished || rank->lost_contact) ? collective->group : "");
  }
  return job.ranks_where([&](const RankEvidence& rank) {
    const auto& own = rank.hook.groups;
    const bool may_be_awaited = groups.contains("") || own.empty() ||
                                std::ranges::any_of(own, [&](const auto& group) { return groups.contains(group); });
    return !groups.empty() && may_be_awaited && !waits_for_peers(rank) && rank.state != RankState::failed;
  });
}

template <class Condition>
Ranks awaited_where(const Case& job, Condition condition) {
  auto ranks = awaited_ranks(job);
  std::erase_if(ranks, [&](const RankEvidence* rank) { return !condition(*rank); });
  return ranks;
}

std::optional<Diagnosis> frozen_rank(const Case& job) {
  const auto in_state = [&](RankState state) {
    return awaited_where(job, [state](const RankEvidence& rank) { return rank.state == state; });
  };
  if (!job.timed_out()) return {};
  if (const auto stopped = in_state(RankState::stopped); !stopped.empty()) {
    return blaming(stopped,
                   {"ranks.stopped", Confidence::certain,
                    text("the others waited for {}, which a signal or a debugger had stopped", names_of(stopped)),
                    "find what sent SIGSTOP, or leave the debugger"});
  }
  const auto blocked = in_state(RankState::in_kernel);
  if (blocked.empty()) return {};
  return blaming(blocked, {"ranks.blocked", Confidence::likely,
                           text("the others waited for {}, blocked in a file system or a driver", names_of(blocked)),
                           "look at dmesg and the mounts on that host"});
}

std::optional<Diagnosis> silent_node(const Case& job) {
  const auto& hosts = job.evidence.silent_hosts;
  if (hosts.empty()) return {};
  return Diagnosis{.id = "ranks.silent_node",
                   .confidence = Confidence::likely,
                   .cause = text("{} did not answer gpulaunch either: frozen, or cut off", abbreviate(hosts)),
                   .cure = "look at that host's console and network. --node-timeout gives such a node up sooner",
                   .host = hosts.front()};
}

std::optional<Diagnosis> early_exit(const Case& job) {
  const auto gone = awaited_where(
      job, [](const RankEvidence& rank) { return rank.state == RankState::finished || rank.hook.is_exiting; });
  if (gone.empty()) return {};
  const bool all_exited =
      std::ranges::all_of(gone, [](const auto* rank) { return rank->state == RankState::finished; });
  return blaming(
      gone, {"ranks.early_exit", all_exited ? Confidence::certain : Confidence::likely,
             text("{} {} while the others were in a collective", names_of(gone),
                  all_exited ? "exited with status 0" : "had left the script"),
             "give every rank the same number of steps, or use DistributedDataParallel's join(). What one rank does "
             "alone, such as evaluating, needs the unwrapped model"});
}

std::optional<Diagnosis> late_rank(const Case& job) {
  const auto late = job.timed_out() ? awaited_ranks(job) : Ranks();
  if (late.empty()) return {};
  const auto all = [&](auto condition) { return std::ranges::all_of(late, condition); };
  const auto waiting = job.ranks_where(waits_for_peers);
  Diagnosis diagnosis{"ranks.late", Confidence::certain,
                      text("{} {} for {}, which ", names_of(waiting),
                           job.failure.kind == FailureKind::hang ? "waited" : "timed out waiting", names_of(late))};
  const auto* was = numbers_of(late).size() == 1 ? "was" : "were";
  // Without a stack, they may have been waiting too.
  if (!all([](const RankEvidence* rank) { return !rank->place.empty(); })) diagnosis.confidence = Confidence::likely;
  if (all([](const RankEvidence* rank) { return !rank->loader_place.empty(); })) {
    diagnosis.cause += "waited for data";
    diagnosis.cure = "look at what the data loader reads there. num_workers=0 shows it in the worker's own stack";
  } else if (all([](const RankEvidence* rank) { return rank->is_active; })) {
    diagnosis.cause += text("{} alive and still working", was);
    diagnosis.cure = text("do that work before the job, or {}", job.failure.kind == FailureKind::hang
                                                                    ? "raise --hang-timeout"
                                                                    : "give init_process_group a longer timeout");
  } else {
    diagnosis.cause += text("{} alive and never came", was);
    diagnosis.cure = "look at what holds it at the line below. If that is meant to take so long, raise the timeout";
  }
  return blaming(late, diagnosis);
}

// The ranks, when every one of them waited in vain. Otherwise none.
Ranks everyone_waiting(const Case& job) {
  const auto waiting = job.ranks_where(waits_for_peers);
  return job.timed_out() && std::ssize(numbers_of(waiting)) == job.evidence.world_size ? waiting : Ranks();
}

std::optional<Diagnosis> unmade_group(const Case& job) {
  const auto waiting = everyone_waiting(job);
  const auto making = job.ranks_where(is_making_a_group);
  if (waiting.empty() || making.empty()) return {};
  if (std::ranges::all_of(waiting, [](const RankEvidence* rank) { return rank->call == "init_process_group"; })) {
    return Diagnosis{"ranks.not_connected", Confidence::likely,
                     "every rank had reached init_process_group, and they did not connect to each other",
                     "take any NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME out of the script, and run `gpulaunch doctor`"};
  }
  return Diagnosis{"ranks.different_groups", Confidence::likely,
                   text("{} waited in {}, and not every rank made that call", names_of(making), making.front()->call),
                   "every rank must call new_group with the same ranks and in the same order, also if it is no member"};
}

std::optional<Diagnosis> all_waiting(const Case& job) {
  const auto waiting = everyone_waiting(job);
  std::set<std::string> calls;
  bool all_send_or_receive = true;
  for (const auto* rank : waiting) {
    const auto* call = current_collective(*rank);
    if (call == nullptr && rank->call.empty()) return {};
    calls.insert(call == nullptr ? rank->call : text("{} {} {}", call->group, call->number, call->name));
    all_send_or_receive &= call == nullptr ? rank->call == "send" || rank->call == "recv" : call->is_point_to_point;
  }
  if (waiting.empty()) return {};
  if (all_send_or_receive) {
    return Diagnosis{"ranks.deadlock", Confidence::likely,
                     "every rank waited in a send or a receive that no other rank had matched",
                     "a send waits for its receive. Order them in pairs, or post both at once with batch_isend_irecv"};
  }
  if (calls.size() > 1)
    return Diagnosis{"ranks.deadlock", Confidence::likely, "the ranks waited for each other in different calls",
                     same_order_cure};
  // Without the recorder, calls of one name may still be different ones.
  const auto* call = current_collective(*waiting.front());
  if (call == nullptr) return {};
  return Diagnosis{"ranks.all_in_one_collective", Confidence::likely,
                   text("every rank had started {}, and it did not finish: the network or a GPU stalled",
                        describe_collective(*call)),
                   "run `gpulaunch doctor --check full` on these nodes"};
}

// A mistake in the script first: it also makes ranks late, or leave early.
constexpr std::array rules{wrong_world_size,      repeated_rank, own_address, stale_lock, caught_error,
                           different_collectives, frozen_rank,   silent_node, early_exit, late_rank,
                           unmade_group,          all_waiting};

// Nodes may differ on purpose, so this counts only once their ranks are out of step.
void suspect_different_scripts(const Case& job, Diagnosis& diagnosis) {
  if (!has(std::array{"ranks.different_collectives", "ranks.different_groups", "ranks.deadlock", "ranks.early_exit",
                      "ranks.unknown"},
           diagnosis.id))
    return;
  std::map<std::string, const RankEvidence*> first_with;
  for (const auto& rank : job.evidence.ranks) {
    const auto& first = *first_with.try_emplace(rank.script, &rank).first->second;
    if (first.script_digest == rank.script_digest) continue;
    diagnosis = {"ranks.different_scripts", Confidence::likely,
                 text("{} differs between {} and {}{}", rank.script, first.host, rank.host,
                      diagnosis.cause.empty() ? "" : ", and " + diagnosis.cause),
                 "give every node the same code"};
    return;
  }
}

}  // namespace

Diagnosis explain_wait(const Failure& failure, const JobEvidence& evidence) {
  const Case job{failure, evidence};
  Diagnosis diagnosis{"ranks.unknown"};
  for (const auto rule : rules) {
    if (auto found = rule(job)) {
      diagnosis = std::move(*found);
      break;
    }
  }
  suspect_different_scripts(job, diagnosis);
  return diagnosis;
}

std::optional<Diagnosis> compare_collectives(const Failure& failure, const JobEvidence& evidence) {
  return different_collectives({failure, evidence});
}

std::string describe_futile_wait(const RankEvidence& rank, int world_size) {
  if (rank.hook.awaits_env_peers && rank.hook.world_size > world_size)
    return text("{}: {}", describe_world_size(rank, world_size), world_size_cure);
  return rank.stale_lock_seconds ? text("a worker waits for {}: {}", describe_lock(rank), lock_cure) : "";
}

}  // namespace gpulaunch
