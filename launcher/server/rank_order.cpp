#include "launcher/server/rank_order.hpp"

#include <deque>
#include <numeric>

#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

using Candidates = std::vector<RankCandidate>;
using CandidateList = std::vector<std::size_t>;  // places in Candidates

// The names of all that a node is part of, from the widest in.
Strings neighbourhoods_of(const Location& location) {
  Strings names;
  for (const auto& name : location.switches) names.push_back(names.empty() ? name : names.back() + '/' + name);
  if (!location.nvlink_domain.empty()) names.push_back(location.domain());
  return names;
}

// Fills the room from the fewest domains, and evenly, so that each of them has spares.
void prefer_few_domains(CandidateList& queue, const Candidates& all, int room) {
  std::map<std::string, CandidateList> by_domain;
  for (const auto place : queue) by_domain[all[place].location.domain()].push_back(place);
  auto domains = collect(by_domain, [](const auto& entry) { return entry.second; });
  std::ranges::sort(domains, {}, [&](const CandidateList& members) {
    return std::tuple(!all[members.front()].hosts_server, -std::ssize(members), members.front());
  });
  std::vector<std::pair<bool, std::size_t>> turns(all.size());
  for (const auto& members : domains) {
    for (std::size_t turn = 0; turn < members.size(); ++turn) turns[members[turn]] = {room <= 0, turn};
    room -= static_cast<int>(members.size());
  }
  std::ranges::stable_sort(queue, {}, [&](std::size_t place) { return turns[place]; });
}

// Gives each lost node's rank to the nearest spare, as its last rank.
void inherit_ranks(const CandidateList& queue, Candidates& all, const RankRules& rules) {
  std::map<int, Strings> vacant;
  for (int rank = 0; const auto& location : rules.last_locations) vacant[rank++] = neighbourhoods_of(location);
  std::map<std::string, std::deque<std::size_t>> spares;
  for (const auto place : queue) {
    const auto& node = all[place];
    if (const auto rank = node.fixed_rank ? node.fixed_rank : node.last_rank) {
      vacant.erase(*rank);
    } else {
      for (const auto& name : neighbourhoods_of(node.location)) spares[name].push_back(place);
    }
  }
  // Every rank looks in its own domain before any looks further. A segment cannot look further.
  do {
    std::erase_if(vacant, [](const auto& entry) { return entry.second.empty(); });
    for (auto& [rank, names] : vacant) {
      auto& near = spares[names.back()];
      names.pop_back();
      while (!near.empty() && all[near.front()].last_rank) near.pop_front();
      if (near.empty()) continue;
      all[near.front()].last_rank = rank;
      names.clear();
    }
  } while (!vacant.empty() && rules.segment == 1);
}

CandidateList whole_segments(const CandidateList& queue, const Candidates& all, int segment) {
  std::map<std::string, CandidateList> unfinished;
  CandidateList whole;
  for (const auto place : queue) {
    auto& members = unfinished[all[place].location.domain()];
    members.push_back(place);
    if (std::ssize(members) >= segment) append(whole, std::exchange(members, {}));
  }
  return whole;
}

// In the candidates' own order.
CandidateList choose_nodes(Candidates& all, const RankRules& rules) {
  CandidateList queue(all.size());
  std::iota(queue.begin(), queue.end(), 0);
  if (std::ssize(all) > rules.room) prefer_few_domains(queue, all, rules.room);
  std::ranges::stable_partition(queue, [&](std::size_t place) { return !all[place].is_last_choice; });
  inherit_ranks(queue, all, rules);
  std::ranges::stable_sort(queue, {},
                           [&](std::size_t place) { return std::pair(!all[place].last_rank, !all[place].fixed_rank); });
  auto chosen = whole_segments(queue, all, rules.segment);
  chosen.resize(std::min<std::size_t>(chosen.size(), rules.room));
  std::ranges::sort(chosen);
  return chosen;
}

// A node gets its fixed rank, or else its last one, and the others fill the gaps.
CandidateList seat_nodes(CandidateList chosen, const Candidates& all) {
  std::map<int, std::size_t> seated;
  for (const auto wish : {&RankCandidate::fixed_rank, &RankCandidate::last_rank}) {
    std::erase_if(chosen, [&](std::size_t place) {
      const auto& rank = all[place].*wish;
      return rank && seated.emplace(*rank, place).second;
    });
  }
  // A job below its maximum size may have holes among those ranks; they close up.
  CandidateList order;
  auto next_free = chosen.begin();
  for (const auto& [rank, place] : seated) {
    while (std::ssize(order) < rank && next_free != chosen.end()) order.push_back(*next_free++);
    order.push_back(place);
  }
  order.insert(order.end(), next_free, chosen.end());
  return order;
}

bool splits_a_segment(const CandidateList& order, const Candidates& all, int segment) {
  for (std::size_t rank = 0; segment > 1 && rank < order.size(); ++rank) {
    if (all[order[rank]].location.domain() != all[order[rank - rank % segment]].location.domain()) return true;
  }
  return false;
}

// Each neighbourhood moves up to its first node.
void gather_neighbours(CandidateList& order, const Candidates& all) {
  std::map<std::string, Strings> above_domain;
  std::map<std::string, std::size_t> first_ranks;
  std::vector<std::pair<std::vector<std::size_t>, std::size_t>> movable;
  for (std::size_t rank = 0; rank < order.size(); ++rank) {
    const auto& [switches, nvlink_domain] = all[order[rank]].location;
    auto path = switches;
    // NVLink outranks the switches: a domain that spans several stays whole, under those of its first node.
    if (!nvlink_domain.empty()) {
      path = above_domain.try_emplace(nvlink_domain, switches).first->second;
      path.push_back("NVLink " + nvlink_domain);
      append(path, switches);
    }
    auto key = collect(neighbourhoods_of({path}),
                       [&](const std::string& name) { return first_ranks.try_emplace(name, rank).first->second; });
    key.push_back(rank);
    if (!all[order[rank]].fixed_rank) movable.emplace_back(std::move(key), order[rank]);
  }
  std::ranges::sort(movable);
  auto next = movable.begin();
  for (auto& place : order) {
    if (!all[place].fixed_rank) place = (next++)->second;
  }
}

}  // namespace

std::vector<std::size_t> order_ranks(std::vector<RankCandidate> candidates, const RankRules& rules) {
  auto order = seat_nodes(choose_nodes(candidates, rules), candidates);
  // A restarted server knows the last ranks, and not how many they were.
  const bool is_resized = !rules.last_locations.empty() && rules.last_locations.size() != order.size();
  if (!rules.keeps_ranks || is_resized || splits_a_segment(order, candidates, rules.segment))
    gather_neighbours(order, candidates);
  return order;
}

void SegmentCount::add(const std::string& domain, int nodes) {
  auto& size = sizes_[domain];
  usable_ += ((size + nodes) / segment_ - size / segment_) * segment_;
  size += nodes;
  if (size == 0) sizes_.erase(domain);
}

int SegmentCount::expendable(int needed) const {
  // The losses that it takes to break each segment. A domain's first goes after its odd nodes.
  std::vector<int> losses;
  for (const auto& [domain, size] : sizes_) {
    for (int whole = 0; whole < size / segment_; ++whole) losses.push_back(whole == 0 ? size % segment_ + 1 : segment_);
  }
  std::ranges::sort(losses);
  losses.resize(usable_ < needed ? 0 : (usable_ - needed) / segment_ + 1);
  return std::max(std::reduce(losses.begin(), losses.end()) - 1, 0);
}

}  // namespace gpulaunch
