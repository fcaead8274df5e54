#include "launcher/diagnosis/ranks.hpp"

#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

bool are_alike(const RankEvidence& left, const RankEvidence& right) {
  const auto traits = [](const RankEvidence& rank) {
    return std::tie(rank.state, rank.lost_contact, rank.stack, rank.loader_place, rank.collectives_started, rank.hook,
                    rank.script_digest);
  };
  return traits(left) == traits(right);
}

std::string describe_state(const RankEvidence& rank) {
  switch (rank.state) {
    case RankState::stopped:
      return "stopped by a signal or a debugger";
    case RankState::in_kernel:
      return "blocked in the kernel, and not answering";
    case RankState::finished:
      return rank.ended_seconds_ago < 1
                 ? "exited with status 0"
                 : text("exited with status 0, {} earlier", describe_age(rank.ended_seconds_ago));
    case RankState::failed:
    case RankState::running:
      break;
  }
  if (rank.lost_contact) return "gave up";
  if (rank.state == RankState::failed) return "failed";
  if (rank.hook.is_exiting) return "exiting";
  if (waits_for_peers(rank)) return "waiting";
  return rank.is_active ? "alive and working" : "alive";
}

}  // namespace

bool waits_for_peers(const RankEvidence& rank) {
  if (rank.lost_contact) return true;
  return rank.state == RankState::running && !rank.hook.is_exiting &&
         (!rank.call.empty() || find_by(rank.hook.collectives, &Collective::finished, false) != nullptr);
}

bool is_making_a_group(const RankEvidence& rank) {
  return has(std::array{"init_process_group", "new_group", "new_subgroups", "new_subgroups_by_enumeration"}, rank.call);
}

const Collective* current_collective(const RankEvidence& rank) {
  if (is_making_a_group(rank)) return nullptr;
  const auto& collectives = rank.hook.collectives;
  const auto* unfinished = find_by(collectives, &Collective::finished, false);
  return unfinished != nullptr || collectives.empty() ? unfinished : &collectives.back();
}

void add_evidence(std::vector<RankEvidence>& all, RankEvidence added, std::size_t most) {
  if (added.ranks.empty()) return;
  const auto alike = std::ranges::find_if(all, [&](const RankEvidence& known) { return are_alike(known, added); });
  if (alike == all.end()) {
    if (all.size() < (waits_for_peers(added) ? most : 2 * most)) all.push_back(std::move(added));
    return;
  }
  alike->is_active = alike->is_active || added.is_active;
  alike->timed_out = alike->timed_out || added.timed_out;
  append(alike->ranks, added.ranks);
  // The lowest rank stays first, with its host.
  if (added.ranks.front() >= alike->ranks.front()) return;
  std::swap(alike->ranks.front(), alike->ranks[alike->ranks.size() - added.ranks.size()]);
  alike->host = added.host;
}

std::string describe_ranks(std::vector<int> ranks) {
  std::ranges::sort(ranks);
  Strings runs;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && std::int64_t{ranks[last + 1]} - ranks[last] <= 1) ++last;
    runs.push_back(first == last ? text("{}", ranks[first]) : text("{}-{}", ranks[first], ranks[last]));
  }
  return abbreviate(runs);
}

std::string name_ranks(const std::vector<int>& ranks) {
  return text("rank{} {}", ranks.size() == 1 ? "" : "s", describe_ranks(ranks));
}

std::string name_with_host(const std::vector<int>& ranks, const std::string& host) {
  return text("{}{} on {}", name_ranks(ranks), ranks.size() > 1 ? ", the first" : "", host);
}

std::string describe_collective(const Collective& collective) {
  return text("{}{}{}{}", collective.name, collective.is_point_to_point ? "" : text(" number {}", collective.number),
              collective.group == "0" ? "" : " of group " + collective.group,
              collective.input.empty() ? "" : text(" ({})", collective.input));
}

std::string describe_bytes(double bytes) {
  constexpr double mebibyte = 1U << 20U;
  return bytes < 1024 * mebibyte ? text("{:.0f} MiB", bytes / mebibyte) : text("{:.1f} GiB", bytes / mebibyte / 1024);
}

std::string describe_age(double seconds) {
  constexpr double minute = 60;
  constexpr double hour = 60 * minute;
  if (seconds < 2 * minute) return text("{:.0f} s", seconds);
  if (seconds < 2 * hour) return text("{:.0f} min", seconds / minute);
  return seconds < 48 * hour ? text("{:.0f} h", seconds / hour) : text("{:.0f} days", seconds / hour / 24);
}

std::string describe_doing(const RankEvidence& rank) {
  auto line = text("{}: {}", name_ranks(rank.ranks), describe_state(rank));
  if (const auto* collective = current_collective(rank)) {
    const bool is_in_it = !collective->finished || rank.lost_contact;
    line += text("{} {}", is_in_it ? " in" : ", after", describe_collective(*collective));
  } else if (!rank.call.empty()) {
    line += " in " + rank.call;
  }
  if (!rank.place.empty()) line += ", at " + rank.place;
  if (!rank.loader_place.empty()) line += "; its data loader's process is at " + rank.loader_place;
  return line;
}

}  // namespace gpulaunch
