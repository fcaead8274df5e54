#pragma once

#include <functional>
#include <vector>

#include "launcher/agent/node.hpp"
#include "launcher/agent/server_link.hpp"

namespace gpulaunch {

// Carries out what the leader asks of this node in a round.
class Tasks {
 public:
  using Send = std::function<void(const message::ToServer&)>;
  Tasks(Loop& loop, Node& node, Send send, const ServerLink& link, bool loopback_only);

  Async<> perform(message::Task task);
  void deliver(const message::Offers& offers);
  void halt(const message::Halt& halt);
  // Frees the ports that were held for the workers.
  void release_ports() { reserved_.clear(); }

 private:
  ReservedPorts reserve_ports();
  Async<Findings> reach(std::string host, int port);

  Loop& loop_;
  Node& node_;
  Send send_;
  const ServerLink& link_;
  bool loopback_only_;
  int round_ = 0;  // 0 between tasks
  std::vector<Fd> reserved_;
};

}  // namespace gpulaunch
