#pragma once

#include "launcher/checks/payloads.hpp"
#include "launcher/protocol/messages.hpp"

namespace gpulaunch::swarm {

// What a healthy machine with eight H100s, eight InfiniBand ports and two Ethernet interfaces would report.
class SimulatedNode {
 public:
  explicit SimulatedNode(int number) : number_(number) {}

  [[nodiscard]] std::string host() const { return text("gpu{}.cluster.example", number_); }
  [[nodiscard]] NodeReport report() const;
  // For a round with an exchange.
  [[nodiscard]] std::string offer(const Order& order) const;
  [[nodiscard]] StepReport answer(const Order& order) const;

  static constexpr int gpus = 8;

 private:
  [[nodiscard]] std::string address_on(int network) const;

  int number_;
};

// Its workers after so many seconds of training, with steps of one second.
std::vector<RankSummary> simulated_ranks(const message::Assigned& place, int second, int slow_rank);

}  // namespace gpulaunch::swarm
