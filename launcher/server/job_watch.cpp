#include "launcher/server/job_watch.hpp"

#include <bit>

#include "launcher/base/ranges.hpp"
#include "launcher/diagnosis/observations.hpp"
#include "launcher/diagnosis/ranks.hpp"

namespace gpulaunch {
namespace {

constexpr auto sweep_period = 900ms;
constexpr auto stale_time = 5s;
constexpr auto answer_time = 4s;
constexpr std::size_t most_named_nodes = 4;
constexpr std::size_t most_stacks = 256;
constexpr std::size_t most_kinds_of_wait = 1000;
// Each goes to every node.
constexpr std::ptrdiff_t most_findings_of_a_kind = 16;
constexpr std::size_t most_findings = 200;

}  // namespace

void JobWatch::hear(MemberId from, std::vector<RankSummary> ranks, std::string why_no_profiler, Instant now) {
  const auto& join = members_.join_of(from);
  const auto& place = members_.place_of(from);
  if (ranks.empty() || std::ssize(ranks) != join.workers || place.first_rank > INT32_MAX - join.workers) return;
  const auto [entry, is_new] = nodes_.try_emplace(from, NodeRanks{join.host});
  if (is_new && !by_first_rank_.emplace(place.first_rank, from).second) return void(nodes_.erase(entry));
  for (int rank = place.first_rank; auto& summary : ranks) summary.rank = rank++;
  world_size_ = place.world_size;
  auto& node = entry->second;
  node.heard = now;
  node.ranks = std::move(ranks);
  node.why_no_profiler = std::move(why_no_profiler);
}

void JobWatch::workers_ended(MemberId member) {
  if (!members_.has_rank(member)) return;
  const auto known = nodes_.find(member);
  auto ranks = known != nodes_.end() ? known->second.ranks : std::vector<RankSummary>(members_.join_of(member).workers);
  for (auto& rank : ranks) {
    if (!rank.has_ended()) rank.doing = Doing::finished;
    rank.memory_bytes = 0;
  }
  hear(member, std::move(ranks), why_no_profiler(member), never);
}

std::vector<const RankSummary*> JobWatch::summaries(Instant heard_since) const {
  std::vector<const RankSummary*> all;
  for (const auto& [first_rank, member] : by_first_rank_) {
    const auto& node = nodes_.at(member);
    if (node.heard < heard_since) continue;
    for (const auto& rank : node.ranks) all.push_back(&rank);
  }
  return all;
}

MemberId JobWatch::member_of(int rank) const { return std::prev(by_first_rank_.upper_bound(rank))->second; }

const RankSummary& JobWatch::summary_of(int rank) const {
  const auto& ranks = nodes_.at(member_of(rank)).ranks;
  return ranks.at(std::min<std::size_t>(rank - ranks.front().rank, ranks.size() - 1));
}

std::vector<std::vector<int>> JobWatch::by_node(const std::vector<int>& ranks) const {
  std::vector<std::vector<int>> nodes;
  for (const int rank : ranks) {
    if (nodes.empty() || member_of(nodes.back().front()) != member_of(rank)) nodes.emplace_back();
    nodes.back().push_back(rank);
  }
  return nodes;
}

void JobWatch::pass_on(Instant now) {
  conclude_looks(now);
  if (!unsent_.empty()) members_.send_all(message::Monitored{attempt_, std::exchange(unsent_, {})});
}

void JobWatch::sweep(Instant now) {
  if (now < next_sweep_) return;
  next_sweep_ = now + sweep_period;
  const auto ranks = summaries(now - stale_time);
  judge_paces(ranks, now);
  judge_waits(ranks, now);
  const auto first = members_.order().front();
  if (now < next_overview_ || ranks.empty() || !members_.contains(first) || !members_.join_of(first).wants_overview)
    return;
  // It grows with the job, and so gets rarer.
  next_overview_ = now + ranks.size() * 1ms;
  outbox_.send(first, message::Overview{attempt_, views()});
}

void JobWatch::judge_paces(Summaries ranks, Instant now) {
  const auto [slowed, recovered] = slow_.judge(ranks, now);
  auto nodes = by_node(slowed);
  const auto latest_first = [this](int rank) { return -slow_.lateness_of(rank)->seconds; };
  for (auto& node : nodes) std::ranges::stable_sort(node, {}, latest_first);
  std::ranges::stable_sort(nodes, {}, [&](const auto& node) { return latest_first(node.front()); });
  for (; nodes.size() > most_named_nodes; nodes.pop_back()) append(nodes[most_named_nodes - 1], nodes.back());
  for (auto& node : nodes)
    ask({.purpose = Look::Purpose::slow_rank, .owing = {member_of(node.front())}, .slow = std::move(node)}, now);

  if (recovered.empty()) return;
  std::erase_if(slow_notices_, [this](const auto& entry) { return !slow_.is_slow(entry.first); });
  members_.send_all(describe_recovery(recovered, nodes_.at(member_of(recovered.front())).host));
}

void JobWatch::name_slow_rank(const Look& look) {
  const int rank = look.slow.front();
  const auto* lateness = slow_.lateness_of(rank);
  const auto* surroundings = find_by(look.seen.surroundings, &message::Surroundings::rank, rank);
  members_.send_all(slow_notices_[rank] =
                        describe_slow_rank(summary_of(rank), look.slow, nodes_.at(member_of(rank)).host,
                                           lateness != nullptr ? *lateness : Lateness(),
                                           surroundings != nullptr ? *surroundings : message::Surroundings()));
}

void JobWatch::judge_waits(Summaries ranks, Instant now) {
  longest_wait_ = 0;
  for (const auto* rank : ranks) {
    if (rank->doing == Doing::in_collective) longest_wait_ = std::max<double>(longest_wait_, rank->still_seconds);
  }
  auto wait = find_long_wait(ranks, world_size_);
  why_hopeless_ = wait && wait->is_hopeless ? describe_hopeless_wait(*wait) : "";
  if (!wait) {
    next_note_seconds_ = long_wait_seconds;
    wait_notice_.reset();
  }
  if (!wait || wait->is_hopeless || wait->seconds < next_note_seconds_) return;
  while (next_note_seconds_ <= wait->seconds && next_note_seconds_ < UINT32_MAX / 4) next_note_seconds_ *= 4;
  Look look{.purpose = Look::Purpose::long_wait};
  for (const int rank : wait->awaited) {
    if (summary_of(rank).has_ended()) {
      add_evidence(look.seen.ranks, {{rank}, nodes_.at(member_of(rank)).host, RankState::finished}, most_stacks);
    } else if (look.owing.size() < most_named_nodes) {
      look.owing.insert(member_of(rank));
    }
  }
  look.wait = std::move(*wait);
  ask(std::move(look), now);
}

void JobWatch::note_long_wait(const Look& look) {
  const auto& wait = look.wait;
  const auto host = wait.awaited.empty() ? "" : nodes_.at(member_of(wait.awaited.front())).host;
  wait_notice_ = describe_long_wait(wait, host, look.seen.ranks);
  // A rank 0 that saves every hour is news the first time, and less each time after.
  const auto kind = text("{} {}", next_note_seconds_, describe_awaited(wait, host, look.seen.ranks));
  if (waits_seen_.size() >= most_kinds_of_wait) waits_seen_.clear();
  if (std::has_single_bit(++waits_seen_[kind])) members_.send_all(*wait_notice_);
}

void JobWatch::take_stacks(const std::set<MemberId>& members, Instant now) {
  if (!is_taking_stacks()) ask({.owing = members}, now);
}

bool JobWatch::is_taking_stacks() const {
  return std::ranges::any_of(looks_, [](const auto& look) { return look.second.purpose == Look::Purpose::stacks; });
}

void JobWatch::ask(Look look, Instant now) {
  look.deadline = now + answer_time;
  for (const auto member : look.owing)
    outbox_.send(member, message::Look{attempt_, looks_made_, look.purpose != Look::Purpose::slow_rank});
  looks_.emplace(looks_made_++, std::move(look));
  conclude_looks(now);
}

void JobWatch::take(MemberId from, message::Seen seen, Instant now) {
  const auto found = looks_.find(seen.look);
  if (seen.attempt != attempt_ || found == looks_.end() || found->second.owing.erase(from) == 0) return;
  auto& all = found->second.seen;
  for (auto& rank : seen.ranks) add_evidence(all.ranks, std::move(rank), most_stacks);
  append(all.surroundings, seen.surroundings);
  conclude_looks(now);
}

void JobWatch::conclude_looks(Instant now) {
  std::erase_if(looks_, [&](const auto& entry) {
    const auto& look = entry.second;
    if (!look.owing.empty() && now < look.deadline) return false;
    if (look.purpose == Look::Purpose::slow_rank) name_slow_rank(look);
    if (look.purpose == Look::Purpose::long_wait) note_long_wait(look);
    if (look.purpose != Look::Purpose::stacks) return true;
    stacks_ = JobEvidence{world_size_, look.seen.ranks};
    for (const auto member : look.owing) {
      if (members_.contains(member)) stacks_->silent_hosts.push_back(members_.join_of(member).host);
    }
    return true;
  });
}

void JobWatch::take(MemberId from, Findings findings) {
  for (auto& finding : findings) {
    finding.node = members_.join_of(from).host;
    if (findings_.size() >= most_findings ||
        std::ranges::count(findings_, finding.id, &Finding::id) >= most_findings_of_a_kind)
      continue;
    findings_.push_back(finding);
    unsent_.push_back(std::move(finding));
  }
}

std::string JobWatch::why_no_profiler(MemberId member) const {
  const auto node = nodes_.find(member);
  return node == nodes_.end() ? "" : node->second.why_no_profiler;
}

std::vector<RankView> JobWatch::views() const {
  return collect(summaries(Instant::min()), [this](const RankSummary* rank) {
    auto view = view_of(*rank);
    if (const auto* lateness = slow_.lateness_of(rank->rank)) view.late_seconds = lateness->seconds;
    if (rank->doing == Doing::working && slow_.is_slow(rank->rank)) view.state = "slow";
    return view;
  });
}

void JobWatch::describe(message::JobView& view) const {
  view.ranks = views();
  for (const auto& [rank, notice] : slow_notices_) view.observations.push_back(notice);
  if (wait_notice_) view.observations.push_back(*wait_notice_);
  view.monitored = findings_;
  view.stacks = stacks_;
}

}  // namespace gpulaunch
