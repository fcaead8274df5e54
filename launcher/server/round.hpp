#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "launcher/base/time.hpp"
#include "launcher/protocol/messages.hpp"

namespace gpulaunch {

// One numbered round: hands out tasks, relays each group's exchange, and gathers the results. Nodes go by rank.
class Round {
 public:
  using Messages = std::vector<std::pair<int, message::ToAgent>>;

  static bool is_valid(const message::OpenRound& request, int nodes);
  Round(int number, message::OpenRound request, Instant now);

  [[nodiscard]] int number() const { return number_; }
  Messages take_tasks();
  Messages offer(int node, std::string payload);
  Messages finish(int node, message::Result result, Instant now);
  Messages tick(Instant now);

  [[nodiscard]] bool complete() const { return unfinished_ == 0; }
  message::Results take_results();
  [[nodiscard]] Instant next_tick() const;
  // A node that has not answered, once even its own timeout has long passed.
  [[nodiscard]] std::optional<int> silent_node(Instant now) const;

 private:
  struct Slot {
    int node = 0;
    std::string task;
    std::optional<std::string> offer;
    std::optional<std::string> result;
  };
  struct Group {
    std::vector<Slot> slots;
    std::size_t offers = 0;
    bool exchange_broken = false;
    bool halting = false;
  };

  int number_;
  Instant give_up_;
  std::vector<Group> groups_;
  std::map<int, std::pair<std::size_t, std::size_t>> slot_of_;
  std::multimap<Instant, std::size_t> halts_;
  std::size_t unfinished_ = 0;
};

}  // namespace gpulaunch
