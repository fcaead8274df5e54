#include "launcher/watch/rank_tracker.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/process/tree.hpp"

namespace gpulaunch {
namespace {

// As long as a pace's window.
constexpr std::size_t usage_looks = 5;

// Even, where a communicator's is odd.
GroupId group_named(const std::string& name, const HookProgress& progress) {
  const auto size = progress.groups.find(name);
  if (size == progress.groups.end()) return {};
  // Nodes may differ in processor and library, so not std::hash.
  std::uint32_t hash = 2166136261;
  for (const unsigned char letter : name) hash = (hash ^ letter) * 16777619;
  return {std::max(hash << 1U, 2U), size->second};
}

// "all_reduce", "_allgather_base", "send 0->1", "recv 1<-0"
TimedCall to_timed_call(const HookCall& call, GroupId group) {
  using enum profiler::Operation;
  const auto started = std::clamp<std::int64_t>(call.started, 0, INT64_MAX / 4);
  TimedCall timed{group, call.number, call.elements, started, started, std::clamp(call.ended, started, INT64_MAX / 4)};
  const auto name = replace_all(call.name, "_", "");
  for (const auto operation : {reduce, all_reduce, all_gather, reduce_scatter, broadcast, send, recv}) {
    if (name.starts_with(replace_all(name_of_operation(operation), "_", ""))) timed.operation = operation;
  }
  // As it is over NCCL.
  if (name.ends_with("barrier")) timed.operation = all_reduce;
  const auto words = split_list(replace_all(replace_all(name, "->", " "), "<-", " "), ' ');
  if (words.size() == 3) timed.peer_offset = natural_less(words[1], words[2]) ? 1 : -1;
  return timed;
}

std::uint16_t scaled(double share, double scale) {
  return static_cast<std::uint16_t>(std::clamp(share * scale, 0.0, double{UINT16_MAX}));
}

}  // namespace

bool RankTracker::is_profiled() const {
  return ring_ && ring_->calls() > 0 && ring_->withdrawal() == profiler::Withdrawal::none;
}

NewCalls RankTracker::take_hooks_calls(const HookProgress& progress) {
  NewCalls fresh;
  for (const auto& call : progress.calls) {
    if (call.id <= last_call_) continue;
    if (call.id - 1 != std::exchange(last_call_, call.id)) fresh = {.follow_a_gap = true};
    if (call.ended != 0) fresh.calls.push_back(to_timed_call(call, group_named(call.group, progress)));
  }
  return fresh;
}

void RankTracker::note_wait(const HookProgress& progress) {
  const auto wait_in = [this](std::string_view name, GroupId group, std::uint64_t number, bool is_point_to_point) {
    summary_.doing = is_point_to_point ? Doing::in_send_or_receive : Doing::in_collective;
    summary_.awaited_group = group;
    summary_.awaited_number = number;
    name.copy(summary_.awaited_name.data(), summary_.awaited_name.size());
  };
  summary_.doing = Doing::working;
  summary_.awaited_name = {};
  if (summary_.still_seconds == 0) return;
  const auto& pending = progress.pending;
  const auto call = is_profiled() ? ring_->running_call() : std::nullopt;
  // NCCL's recorder cannot tell, but a collective whose kernel has not begun waits for no peer.
  const bool is_queued = is_profiled() && ring_->has_unfinished_call();
  summary_.wait_has_two_witnesses = pending && pending->id >= 0 && (call || pending->blocks) ? 1 : 0;
  if (call) {
    wait_in(name_of_operation(call->operation), call->group, call->number, call->is_point_to_point());
  } else if (pending && (!is_queued || pending->backend == "gloo" || pending->id < 0)) {
    wait_in(pending->name, group_named(pending->group, progress), pending->number, pending->is_point_to_point);
  }
}

void RankTracker::note_groups(const HookProgress& progress) {
  auto groups = meter_.groups();
  summary_.step_groups = std::min(groups.size(), RankSummary::most_groups);
  for (const auto group : is_profiled() ? ring_->groups() : std::vector<GroupId>()) add_once(groups, group);
  for (const auto& [name, size] : progress.groups) add_once(groups, group_named(name, progress));
  groups.resize(RankSummary::most_groups);
  std::ranges::copy(groups, summary_.groups.begin());
}

void RankTracker::note_usage() {
  const auto now = read_usage(summary_.pid);
  summary_.memory_bytes = now.memory_bytes;
  const auto& last = usage_.emplace_back(Usage{Clock::now(), now.running_seconds, now.waiting_seconds});
  if (usage_.size() > usage_looks) usage_.pop_front();
  const auto& first = usage_.front();
  const double seconds = std::max(to_seconds(last.at - first.at), 1.0);
  summary_.cpu_percent = scaled((last.running_seconds - first.running_seconds) / seconds, 100);
  summary_.cpu_wait_permille = scaled((last.waiting_seconds - first.waiting_seconds) / seconds, 1000);
}

RankSummary RankTracker::look(const WatchedWorker& worker) {
  const auto progress = read_progress(worker.stem);
  const auto source = is_profiled()       ? WatchSource::nccl_profiler
                      : progress.pid != 0 ? WatchSource::python_hook
                                          : WatchSource::none;
  const auto fresh = is_profiled() ? ring_->take_calls() : take_hooks_calls(progress);
  const bool has_wrong_times = is_profiled() && ring_->has_wrong_times();
  if (std::exchange(summary_.source, source) != source || has_wrong_times) meter_ = {};
  if (!has_wrong_times) meter_.add(fresh);

  const auto activity = progress.count + (ring_ ? ring_->calls() : 0);
  const auto pending = progress.pending ? std::optional(progress.pending->id) : std::nullopt;
  const bool waits_anew = pending && last_pending_ && pending != last_pending_;
  // A host that is far ahead of its GPU enqueues nothing, while its kernels still end.
  const bool has_moved = activity != activity_ || waits_anew || (is_profiled() && !fresh.calls.empty());
  activity_ = activity;
  last_pending_ = pending;

  summary_.rank = worker.rank;
  summary_.collectives = is_profiled() ? ring_->calls() : std::max(progress.count, summary_.collectives);
  summary_.still_seconds = has_moved ? 0 : summary_.still_seconds + 1;
  summary_.pace = meter_.pace();
  summary_.has_graphs = is_profiled() && ring_->has_graphs() ? 1 : 0;
  note_wait(progress);
  // A worker that destroys its groups and leaves is still missed in them.
  if (!progress.groups.empty() || (is_profiled() && !ring_->groups().empty())) note_groups(progress);
  if (worker.pid == 0) {
    summary_.doing = worker.has_failed ? Doing::failed : Doing::finished;
    summary_.memory_bytes = 0;
    return summary_;
  }
  // Behind a wrapper script, its Python is the process that matters.
  summary_.pid = progress.pid != 0 && path_exists(text("/proc/{}", progress.pid)) ? progress.pid : worker.pid;
  note_usage();
  return summary_;
}

}  // namespace gpulaunch
