#include "launcher/server/inquiry.hpp"

#include "launcher/diagnosis/ranks.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t most_kinds_of_rank = 256;
constexpr std::size_t most_ranks = 1U << 20U;

}  // namespace

void Inquiry::ask(const std::set<MemberId>& members, const message::CollectEvidence& request, Outbox& outbox,
                  Instant now) {
  deadline_ = std::min(deadline_, now + from_seconds(request.seconds));
  if (has_asked()) return;
  asked_at_ = now;
  owing_ = members;
  for (const auto id : members) outbox.send(id, request);
  outbox.add(action::LookAtStore{});
}

void Inquiry::take(MemberId from, message::Evidence evidence) {
  if (evidence.is_asked_for && owing_.erase(from) == 0) return;
  for (auto& rank : evidence.ranks) {
    // What a rank did when the failure came counts, and not how it ended afterwards.
    std::erase_if(rank.ranks, [this](int number) {
      return known_ranks_.size() >= most_ranks || !known_ranks_.insert(number).second;
    });
    add_evidence(evidence_.ranks, std::move(rank), most_kinds_of_rank);
  }
  if (evidence_.nccl_status.empty()) evidence_.nccl_status = std::move(evidence.nccl_status);
}

void Inquiry::node_finished(const message::Assigned& place, const message::Join& join, Instant now) {
  finished_.push_back({join.host, place.first_rank, join.workers, now});
}

JobEvidence Inquiry::evidence(const Members& members) const {
  auto all = evidence_;
  for (const auto& node : finished_) {
    RankEvidence rank;
    rank.host = node.host;
    rank.state = RankState::finished;
    rank.ended_seconds_ago = has_asked() && node.at < asked_at_ ? to_seconds(asked_at_ - node.at) : 0;
    for (std::int64_t number = node.first_rank; number < std::int64_t{node.first_rank} + node.workers; ++number) {
      if (!known_ranks_.contains(static_cast<int>(number))) rank.ranks.push_back(static_cast<int>(number));
    }
    add_evidence(all.ranks, std::move(rank), most_kinds_of_rank);
  }
  for (const auto id : owing_) {
    if (members.contains(id)) all.silent_hosts.push_back(members.join_of(id).host);
  }
  const auto ranked = std::ranges::find_if(members.order(), [&](MemberId id) { return members.has_rank(id); });
  if (ranked != members.order().end()) all.world_size = members.place_of(*ranked).world_size;
  return all;
}

}  // namespace gpulaunch
