#include "launcher/server/roster.hpp"

#include <algorithm>

#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

std::string node_range(const message::Terms& terms) {
  return terms.min_nodes == terms.max_nodes ? std::to_string(terms.min_nodes)
                                            : text("{}:{}", terms.min_nodes, terms.max_nodes);
}

}  // namespace

std::optional<std::string> Roster::objection(const message::Join& join, const std::set<MemberId>& replaceable) const {
  const auto& theirs = join.terms;
  if (theirs.release != terms_.release) return describe_releases(terms_.release, theirs.release);
  if (theirs.run_id != terms_.run_id) {
    return text(
        "another job is using this endpoint: its run id is '{}' and this node's is '{}'. Give every node the "
        "same --rdzv-id, or use another port",
        terms_.run_id, theirs.run_id);
  }
  if (theirs.command != terms_.command) {
    return text("the other nodes were started for '{}' and this one for '{}'", terms_.command, theirs.command);
  }
  if (theirs.min_nodes != terms_.min_nodes || theirs.max_nodes != terms_.max_nodes) {
    return text("the job's node count is {} and this node's is {}. Give every node the same --nnodes",
                node_range(terms_), node_range(theirs));
  }
  if (join.workers < 1 || join.workers > max_workers_on_node) {
    return text("a node has 1 to {} workers, not {}", max_workers_on_node, join.workers);
  }
  if (!join.node_rank) return std::nullopt;
  if (*join.node_rank < 0 || *join.node_rank >= terms_.max_nodes) {
    return text("node rank {} is outside 0 to {}", *join.node_rank, terms_.max_nodes - 1);
  }
  if (join.rank_may_repeat) return std::nullopt;
  auto holders = claimants_of(join.node_rank);
  std::erase_if(holders, [&](MemberId id) { return replaceable.contains(id); });
  const bool held_for_server = join.node_rank == terms_.server_rank && !join.hosts_server;
  if (holders.empty() && !held_for_server) return std::nullopt;
  return text("{}: {} is already taken by {}. Give each node its own --node-rank", duplicate_rank_refusal,
              *join.node_rank, held_for_server ? terms_.server_host : members_.at(holders.front()).host);
}

std::vector<MemberId> Roster::claimants_of(std::optional<int> rank) const {
  // Two are enough to show that it is contested, and under c10d every node may ask for 0.
  std::vector<MemberId> claimants;
  for (auto [next, last] = asked_ranks_.equal_range(rank.value_or(-1)); next != last && claimants.size() < 2; ++next)
    claimants.push_back(next->second);
  return claimants;
}

void Roster::add(MemberId id, message::Join join, std::optional<int> last_rank) {
  if (join.node_rank) asked_ranks_.emplace(*join.node_rank, id);
  if (last_rank) last_ranks_[id] = *last_rank;
  for (auto& host : std::exchange(join.bad_hosts, {})) bad_hosts_.insert(std::move(host));
  segments_.add(join.location.domain());
  members_.emplace(id, std::move(join));
}

void Roster::remove(MemberId id) {
  const auto member = members_.extract(id);
  if (member.empty()) return;
  last_ranks_.erase(id);
  segments_.add(member.mapped().location.domain(), -1);
  if (const auto rank = member.mapped().node_rank) {
    const auto [first, last] = asked_ranks_.equal_range(*rank);
    asked_ranks_.erase(std::find_if(first, last, [&](const auto& asked) { return asked.second == id; }));
  }
}

std::vector<MemberId> Roster::in_order() const {
  auto entries = collect(members_, [](const auto& entry) { return &entry; });
  const bool scheduled =
      std::ranges::all_of(members_, [](const auto& entry) { return entry.second.scheduler_index.has_value(); });
  std::ranges::stable_sort(entries, [&](const auto* left, const auto* right) {
    const auto& a = left->second;
    const auto& b = right->second;
    if (scheduled && a.scheduler_index != b.scheduler_index) return a.scheduler_index < b.scheduler_index;
    return a.hosts_server != b.hosts_server ? a.hosts_server : natural_less(a.host, b.host);
  });
  return collect(entries, [](const auto* entry) { return entry->first; });
}

std::vector<MemberId> Roster::choose_order(bool keeps_ranks) {
  const auto ids = in_order();
  const auto candidates = collect(ids, [this](MemberId id) {
    const auto& join = members_.at(id);
    RankCandidate candidate{.location = join.index_is_rank ? Location() : join.location,
                            .hosts_server = join.hosts_server};
    if (claimants_of(join.node_rank).size() == 1) candidate.fixed_rank = join.node_rank;
    if (last_ranks_.contains(id)) candidate.last_rank = last_ranks_.at(id);
    candidate.is_last_choice = is_remembered(id) && !join.hosts_server;
    return candidate;
  });
  const auto places = order_ranks(candidates, {terms_.max_nodes, terms_.segment, keeps_ranks, last_locations_});
  last_locations_ = collect(places, [&](std::size_t place) { return candidates[place].location; });
  auto order = collect(places, [&](std::size_t place) { return ids[place]; });
  last_ranks_.clear();
  for (int rank = 0; rank < std::ssize(order); ++rank) last_ranks_[order[rank]] = rank;
  return order;
}

std::vector<message::Assigned> Roster::assign(const std::vector<MemberId>& order) const {
  std::vector<message::Assigned> places;
  std::map<std::string, int> role_sizes;
  int world_size = 0;
  std::map<std::string, int> group_of_host;
  int groups = 0;
  std::optional<int> host_rank;
  for (const auto id : order) {
    const auto& join = members_.at(id);
    if (join.hosts_server) host_rank = places.size();
    places.push_back({.node_rank = static_cast<int>(places.size()),
                      .nodes = static_cast<int>(order.size()),
                      .first_rank = world_size,
                      .first_role_rank = role_sizes[join.role],
                      .run_id = terms_.run_id,
                      .server_host = terms_.server_host,
                      .max_restarts = terms_.max_restarts.value_or(0)});
    const int group = join.shares_host ? group_of_host.emplace(join.host, groups).first->second : groups;
    places.back().group_rank = group;
    groups = std::max(groups, group + 1);
    world_size += join.workers;
    role_sizes[join.role] += join.workers;
  }
  for (auto& place : places) {
    place.world_size = world_size;
    place.groups = groups;
    place.host_rank = host_rank;
    place.role_world_size = role_sizes[members_.at(order[place.node_rank]).role];
  }
  return places;
}

std::string Roster::who_is_here() const {
  Strings here;
  for (const auto id : in_order()) {
    const auto& join = members_.at(id);
    here.push_back(join.node_rank ? text("{} (node rank {})", join.host, *join.node_rank) : join.host);
  }
  // Nodes that were started by hand on one machine share its name.
  std::map<std::string, int> sharing;
  std::erase_if(here, [&](const std::string& name) { return ++sharing[name] > 1; });
  for (auto& name : here) name += sharing[name] > 1 ? text(" ({} nodes)", sharing[name]) : "";
  if (size() >= terms_.min_nodes && segments_.usable() < terms_.min_nodes) {
    const auto sizes = collect(segments_.sizes(), [](const auto& domain) {
      return text("{} in {}", domain.second, domain.first.empty() ? "no known domain" : domain.first);
    });
    return text("{} nodes are here, and whole segments of {} make only {} of the {} needed: {}", size(), terms_.segment,
                segments_.usable(), terms_.min_nodes, abbreviate(sizes));
  }
  if (size() >= terms_.min_nodes && segments_.usable() < terms_.max_nodes) {
    return text("{} of {} nodes are here: {}. That is enough, and the job starts shortly unless more come", size(),
                node_range(terms_), abbreviate(here));
  }
  Strings missing;
  for (int rank = 0; rank < terms_.max_nodes; ++rank) {
    if (!asked_ranks_.contains(rank)) missing.push_back(std::to_string(rank));
  }
  const int absent = terms_.max_nodes + terms_.spares - size();
  const bool ranks_are_known = size() > 0 && std::ssize(missing) == absent;
  return text(
      "{} of {} nodes are here: {}. Missing: {}", size(), node_range(terms_), abbreviate(here),
      ranks_are_known ? text("node rank{} {}", absent == 1 ? "" : "s", abbreviate(missing)) : counted(absent, "node"));
}

}  // namespace gpulaunch
