#include "launcher/diagnosis/cause.hpp"

#include <map>

#include "launcher/base/ranges.hpp"
#include "launcher/diagnosis/ranks.hpp"
#include "launcher/diagnosis/waits.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t most_rank_lines = 7;
constexpr std::size_t most_key_lines = 2;
constexpr std::size_t most_blamed_ranks = 1024;
constexpr std::size_t stacks_shown = 6;
constexpr std::size_t most_remembered = 8;

// Those at fault first, and then the rarest.
Strings describe_everyone(const JobEvidence& evidence, const std::vector<int>& blamed) {
  std::map<std::string, RankEvidence> by_doing;
  for (const auto& rank : evidence.ranks) {
    auto anonymous = rank;
    anonymous.ranks.clear();
    append(by_doing.try_emplace(describe_doing(anonymous), anonymous).first->second.ranks, rank.ranks);
  }
  auto groups = collect(by_doing, [](const auto& entry) { return entry.second; });
  std::ranges::stable_sort(groups, {}, [&](const RankEvidence& group) {
    return std::tuple(!std::ranges::binary_search(blamed, group.ranks.front()), group.ranks.size(),
                      group.ranks.front());
  });
  auto lines = collect(groups, describe_doing);
  if (lines.size() <= most_rank_lines) return lines;
  // The last is the largest group.
  const auto left_out = std::ssize(lines) - static_cast<std::ptrdiff_t>(most_rank_lines) + 1;
  lines.erase(lines.end() - 1 - left_out, lines.end() - 1);
  lines.push_back(text("and ranks at {} other places", left_out));
  return lines;
}

Strings describe_keys(const Failure& failure, const JobEvidence& evidence) {
  Strings lines;
  for (const auto& [key, waiting, set_beside] : evidence.awaited_keys) {
    if (lines.size() == most_key_lines || (waiting == 0 && !contains(failure.output, key))) continue;
    lines.push_back(text("the store: nobody set {}{}{}", key,
                         waiting == 0 ? "" : text(", for which {} waited", counted(waiting, "client")),
                         set_beside.empty() ? "" : "; beside it were set " + abbreviate(set_beside)));
  }
  return lines;
}

// Adds every rank's stack, and names the odd one out.
void describe_hang(Failure& hang, const JobEvidence& evidence, const Diagnosis& diagnosis) {
  std::map<std::string, RankEvidence> by_stack;
  for (const auto& rank : evidence.ranks) {
    auto [entry, is_new] = by_stack.try_emplace(rank.stack, rank);
    if (!is_new) append(entry->second.ranks, rank.ranks);
    entry->second.collectives_started = std::min(entry->second.collectives_started, rank.collectives_started);
  }
  const auto oddness = [&](const RankEvidence& group) {
    return std::tuple(!std::ranges::binary_search(diagnosis.ranks, group.ranks.front()), group.collectives_started,
                      group.ranks.size());
  };
  auto groups = collect(by_stack, [](const auto& entry) { return entry.second; });
  std::ranges::stable_sort(groups, {}, oddness);
  if (!evidence.silent_hosts.empty()) {
    hang.host = evidence.silent_hosts.front();
    hang.detail += text(", and {} did not answer", abbreviate(evidence.silent_hosts));
  } else if (groups.size() > 1 && (!diagnosis.ranks.empty() || oddness(groups[0]) < oddness(groups[1]))) {
    const auto& odd = diagnosis.ranks.empty() ? groups.front().ranks : diagnosis.ranks;
    hang.rank = odd.front();
    hang.host = diagnosis.ranks.empty() ? groups.front().host : diagnosis.host;
    hang.detail +=
        text(". The odd {} {}, on {}", odd.size() == 1 ? "one out is" : "ones out are", name_ranks(odd), hang.host);
  } else if (groups.size() == 1 && evidence.world_size > 1) {
    hang.detail += ". Every rank is at the same place";
  }
  Strings lines;
  for (const auto& group : groups) {
    // The oddest, and the last.
    if (lines.size() / 2 + 1 >= stacks_shown && &group != &groups.back()) continue;
    const auto* last = current_collective(group);
    lines.push_back(
        text("{}{}:", name_ranks(group.ranks), last == nullptr ? "" : ", last in " + describe_collective(*last)));
    lines.push_back(group.state == RankState::finished ? "  it has ended" : group.stack);
  }
  if (!evidence.nccl_status.empty()) append(lines, {"NCCL's status:", evidence.nccl_status});
  hang.output = join(lines, "\n");
}

bool is_a_wait(const Failure& failure) {
  return failure.kind == FailureKind::communication || failure.kind == FailureKind::hang;
}

// Without the numbers, which change from one attempt to the next.
std::string gist_of(const Failure& failure) {
  auto words = failure.diagnosis ? failure.diagnosis->id : failure.exception + failure.detail;
  std::erase_if(words, [](unsigned char letter) { return std::isdigit(letter) != 0; });
  return text("{} {} {}", name_of(failure.kind), failure.status, words);
}

}  // namespace

bool needs_collectives(const Failure& failure) {
  return is_a_wait(failure) || (failure.diagnosis && failure.diagnosis->id.starts_with("collectives."));
}

Failure find_cause(Failure failure, const JobEvidence& evidence) {
  if (!is_a_wait(failure)) {
    if (auto found = needs_collectives(failure) ? compare_collectives(failure, evidence) : std::nullopt)
      failure.diagnosis = std::move(found);
    return failure;
  }
  auto diagnosis = explain_wait(failure, evidence);
  diagnosis.evidence = describe_everyone(evidence, diagnosis.ranks);
  append(diagnosis.evidence, describe_keys(failure, evidence));
  if (failure.kind == FailureKind::hang) describe_hang(failure, evidence, diagnosis);
  diagnosis.ranks.resize(std::min(diagnosis.ranks.size(), most_blamed_ranks));
  failure.diagnosis = std::move(diagnosis);
  return failure;
}

const Finding* fitting_finding(const Failure& failure, const Findings& findings) {
  const auto id = failure.diagnosis.value_or(Diagnosis()).id;
  const auto said = lower(failure.exception.empty() ? failure.output : failure.exception);
  const bool is_unexplained = id.empty() && failure.kind == FailureKind::error;
  const bool is_stall = has(std::array{"ranks.unknown", "ranks.all_in_one_collective", "ranks.not_connected"}, id);
  const bool of_network = is_stall || id == "distributed.unreachable" || (is_unexplained && contains(said, "nccl"));
  const bool of_gpu = id == "ranks.all_in_one_collective" || id == "cuda.hardware" || id == "cuda.launch_failure" ||
                      (is_unexplained && (contains(said, "cuda") || contains(said, "cudnn")));
  const auto found = std::ranges::find_if(findings, [&](const Finding& finding) {
    const bool is_there = is_stall || finding.node.empty() || finding.node == failure.host;
    const auto plugin = finding.id.substr(0, finding.id.find('.'));
    return finding.severity <= Severity::warning &&
           (plugin == "network" ? of_network : of_gpu && is_there && (plugin == "health" || plugin == "cuda_compat"));
  });
  return found == findings.end() ? nullptr : &*found;
}

void remember_failure(std::vector<RepeatedFailure>& failures, Failure failure, int attempt) {
  const auto gist = gist_of(failure);
  if (auto* known = find_by(failures, [](const RepeatedFailure& past) { return gist_of(past.failure); }, gist)) {
    ++known->times;
    return;
  }
  // The first ones explain most, and the last is the job's end.
  if (failures.size() == most_remembered) failures.pop_back();
  failure.output.clear();
  failures.push_back({attempt, 1, std::move(failure)});
}

}  // namespace gpulaunch
