#pragma once

#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "launcher/base/time.hpp"
#include "launcher/rendezvous/messages.hpp"

namespace gpulaunch {

// One numbered round: hands out tasks, relays each group's exchange, and gathers the results. Nodes go by rank.
class Round {
 public:
  using Mail = std::vector<std::pair<int, message::ToAgent>>;

  static bool is_valid(const message::OpenRound& request, int nodes);
  Round(int number, message::OpenRound request, Instant now);

  [[nodiscard]] int number() const { return number_; }
  Mail take_tasks();
  Mail offer(int node, std::string payload);
  Mail finish(int node, message::Result result, Instant now);
  Mail tick(Instant now);

  [[nodiscard]] bool complete() const { return unfinished_ == 0; }
  message::Results take_results();
  [[nodiscard]] Instant next_tick() const;
  // A node that has not answered, once even its own timeout has long passed.
  [[nodiscard]] std::optional<int> silent_node(Instant now) const;

 private:
  struct Seat {
    int node = 0;
    std::string task;
    std::optional<std::string> offer;
    std::optional<std::string> result;
  };
  struct Table {
    std::vector<Seat> seats;
    std::size_t offers = 0;
    bool exchange_broken = false;
    bool halting = false;
  };

  int number_;
  Instant give_up_;
  std::vector<Table> tables_;
  std::map<int, std::pair<std::size_t, std::size_t>> seat_of_;
  std::multimap<Instant, std::size_t> halts_;
  std::size_t unfinished_ = 0;
};

}  // namespace gpulaunch
