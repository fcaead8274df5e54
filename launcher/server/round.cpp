#include "launcher/server/round.hpp"

#include <set>

namespace gpulaunch {
namespace {

// Nodes end their own tasks at the round's timeout; this covers killing them and answering.
constexpr auto answer_margin = 15s;
// Peers of a node that halts often have an error of their own on the way.
constexpr auto halt_delay = 2s;

}  // namespace

bool Round::is_valid(const message::OpenRound& request, int nodes) {
  std::set<int> seen;
  for (const auto& group : request.groups) {
    if (group.nodes.size() != group.payloads.size()) return false;
    for (const int node : group.nodes) {
      if (node < 0 || node >= nodes || !seen.insert(node).second) return false;
    }
  }
  return true;
}

Round::Round(int number, message::OpenRound request, Instant now)
    : number_(number), give_up_(now + from_seconds(request.seconds) + answer_margin) {
  for (auto& group : request.groups) {
    auto& state = groups_.emplace_back();
    for (std::size_t i = 0; i < group.nodes.size(); ++i) {
      slot_of_[group.nodes[i]] = {groups_.size() - 1, i};
      state.slots.push_back({.node = group.nodes[i], .task = std::move(group.payloads[i])});
      ++unfinished_;
    }
  }
}

Round::Messages Round::take_tasks() {
  Messages messages;
  for (auto& state : groups_) {
    const int size = static_cast<int>(state.slots.size());
    for (int i = 0; i < size; ++i) {
      messages.emplace_back(state.slots[i].node, message::Task{number_, i, size, std::move(state.slots[i].task)});
    }
  }
  return messages;
}

Round::Messages Round::offer(int node, std::string payload) {
  const auto place = slot_of_.find(node);
  if (place == slot_of_.end()) return {};
  auto& state = groups_[place->second.first];
  auto& slot = state.slots[place->second.second];
  if (slot.offer || slot.result) return {};
  slot.offer = std::move(payload);
  if (state.exchange_broken) return {{node, message::Offers{.round = number_}}};

  const std::size_t size = state.slots.size();
  if (++state.offers < size) return {};
  const auto offer_of = [&](std::size_t index) { return state.slots[index % size].offer.value_or(""); };
  Messages messages;
  for (std::size_t i = 0; i < size; ++i) {
    messages.emplace_back(state.slots[i].node,
                          message::Offers{number_, true, offer_of(0), offer_of(i + size - 1), offer_of(i + 1)});
  }
  return messages;
}

Round::Messages Round::finish(int node, message::Result result, Instant now) {
  const auto place = slot_of_.find(node);
  if (place == slot_of_.end()) return {};
  auto& state = groups_[place->second.first];
  auto& slot = state.slots[place->second.second];
  if (slot.result) return {};
  slot.result = std::move(result.payload);
  --unfinished_;
  if (result.halt && !std::exchange(state.halting, true)) halts_.emplace(now + halt_delay, place->second.first);

  Messages messages;
  if (state.offers < state.slots.size() && !std::exchange(state.exchange_broken, true)) {
    for (const auto& other : state.slots) {
      if (other.offer && !other.result) messages.emplace_back(other.node, message::Offers{.round = number_});
    }
  }
  return messages;
}

Round::Messages Round::tick(Instant now) {
  Messages messages;
  while (!halts_.empty() && halts_.begin()->first <= now) {
    for (const auto& slot : groups_[halts_.begin()->second].slots) {
      if (!slot.result) messages.emplace_back(slot.node, message::Halt{number_});
    }
    halts_.erase(halts_.begin());
  }
  return messages;
}

message::Results Round::take_results() {
  message::Results results;
  for (auto& state : groups_) {
    auto& payloads = results.groups.emplace_back();
    for (auto& slot : state.slots) payloads.push_back(std::move(slot.result).value_or(""));
  }
  return results;
}

Instant Round::next_tick() const { return halts_.empty() ? give_up_ : std::min(give_up_, halts_.begin()->first); }

std::optional<int> Round::silent_node(Instant now) const {
  if (now < give_up_) return std::nullopt;
  for (const auto& state : groups_) {
    for (const auto& slot : state.slots) {
      if (!slot.result) return slot.node;
    }
  }
  return std::nullopt;
}

}  // namespace gpulaunch
