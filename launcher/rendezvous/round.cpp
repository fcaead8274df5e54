#include "launcher/rendezvous/round.hpp"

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
    auto& table = tables_.emplace_back();
    for (std::size_t i = 0; i < group.nodes.size(); ++i) {
      seat_of_[group.nodes[i]] = {tables_.size() - 1, i};
      table.seats.push_back({.node = group.nodes[i], .task = std::move(group.payloads[i])});
      ++unfinished_;
    }
  }
}

Round::Mail Round::take_tasks() {
  Mail mail;
  for (auto& table : tables_) {
    const int size = static_cast<int>(table.seats.size());
    for (int i = 0; i < size; ++i) {
      mail.emplace_back(table.seats[i].node, message::Task{number_, i, size, std::move(table.seats[i].task)});
    }
  }
  return mail;
}

Round::Mail Round::offer(int node, std::string payload) {
  const auto place = seat_of_.find(node);
  if (place == seat_of_.end()) return {};
  auto& table = tables_[place->second.first];
  auto& seat = table.seats[place->second.second];
  if (seat.offer || seat.result) return {};
  seat.offer = std::move(payload);
  if (table.exchange_broken) return {{node, message::Offers{.round = number_}}};

  const std::size_t size = table.seats.size();
  if (++table.offers < size) return {};
  const auto offer_of = [&](std::size_t index) { return table.seats[index % size].offer.value_or(""); };
  Mail mail;
  for (std::size_t i = 0; i < size; ++i) {
    mail.emplace_back(table.seats[i].node,
                      message::Offers{number_, true, offer_of(0), offer_of(i + size - 1), offer_of(i + 1)});
  }
  return mail;
}

Round::Mail Round::finish(int node, message::Result result, Instant now) {
  const auto place = seat_of_.find(node);
  if (place == seat_of_.end()) return {};
  auto& table = tables_[place->second.first];
  auto& seat = table.seats[place->second.second];
  if (seat.result) return {};
  seat.result = std::move(result.payload);
  --unfinished_;
  if (result.halt && !std::exchange(table.halting, true)) halts_.emplace(now + halt_delay, place->second.first);

  Mail mail;
  if (table.offers < table.seats.size() && !std::exchange(table.exchange_broken, true)) {
    for (const auto& other : table.seats) {
      if (other.offer && !other.result) mail.emplace_back(other.node, message::Offers{.round = number_});
    }
  }
  return mail;
}

Round::Mail Round::tick(Instant now) {
  Mail mail;
  while (!halts_.empty() && halts_.begin()->first <= now) {
    for (const auto& seat : tables_[halts_.begin()->second].seats) {
      if (!seat.result) mail.emplace_back(seat.node, message::Halt{number_});
    }
    halts_.erase(halts_.begin());
  }
  return mail;
}

message::Results Round::take_results() {
  message::Results results;
  for (auto& table : tables_) {
    auto& payloads = results.groups.emplace_back();
    for (auto& seat : table.seats) payloads.push_back(std::move(seat.result).value_or(""));
  }
  return results;
}

Instant Round::next_tick() const { return halts_.empty() ? give_up_ : std::min(give_up_, halts_.begin()->first); }

std::optional<int> Round::silent_node(Instant now) const {
  if (now < give_up_) return std::nullopt;
  for (const auto& table : tables_) {
    for (const auto& seat : table.seats) {
      if (!seat.result) return seat.node;
    }
  }
  return std::nullopt;
}

}  // namespace gpulaunch
