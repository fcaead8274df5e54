#pragma once

#include <functional>
#include <vector>

#include "launcher/agent/node.hpp"
#include "launcher/agent/server_link.hpp"

namespace gpulaunch {

// Carries out what the leader asks of this node in a round, one task at a time.
class Tasks {
 public:
  using Send = std::function<void(message::ToServer)>;
  Tasks(Loop& loop, Node& node, Send send, const ServerLink& link, bool loopback_only,
        std::vector<Subnet> store_clients);

  void take(message::Task task) { start(loop_, perform(std::move(task), generation_)); }
  void deliver(const message::Offers& offers);
  void halt(const message::Halt& halt);
  // Ends the task in progress, and drops its result.
  void abandon();
  // Frees the ports that were held for the workers.
  void release_ports() { reserved_.clear(); }

  // For work that comes from elsewhere than the server. The server's tasks wait in between.
  Async<> hold();
  void release();
  Async<StepReport> carry_out(message::Task task, std::function<void(const Json&)> on_offer);

 private:
  Async<> perform(message::Task task, int generation);
  ReservedPorts reserve_ports(bool serves_store, const std::string& host);
  Async<Findings> reach(std::string host, int port);

  Loop& loop_;
  Node& node_;
  Send send_;
  const ServerLink& link_;
  bool loopback_only_;
  Condition released_;
  bool held_ = false;
  int round_ = 0;  // 0 between tasks
  int generation_ = 0;
  std::vector<Fd> reserved_;
  // A standalone server may restart, so its jobs' stores are on their node rank 0.
  StoreService store_;
  std::optional<Listener> store_listener_;
};

}  // namespace gpulaunch
