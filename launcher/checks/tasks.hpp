#pragma once

#include "launcher/checks/payloads.hpp"
#include "launcher/net/listener.hpp"
#include "launcher/protocol/messages.hpp"
#include "launcher/store/service.hpp"

namespace gpulaunch {

using SendToServer = std::function<void(message::ToServer)>;

// Carries out what the leader asks of this node in a round, one task at a time.
class Tasks {
 public:
  Tasks(Loop& loop, Node& node, SendToServer send, bool loopback_only, std::vector<Subnet> store_clients);

  void set_server_port(int port) { server_port_ = port; }
  void take(message::Task task) { running_.start(exclusively(perform(std::move(task)))); }
  void deliver(const message::Offers& offers);
  void halt(const message::Halt& halt);
  // Those from the server, whether they run or wait.
  Scope& running() { return running_; }
  // Frees the ports that were held for the workers.
  void release_ports() { reserved_.clear(); }

  // Waits until no other work has the node, and keeps later work waiting.
  Async<> exclusively(Async<> work);
  Async<StepReport> carry_out(message::Task task, PluginRunner::OnOffer on_offer);

 private:
  Async<> perform(message::Task task);
  Async<StepReport> measure(Order order, GroupPlace place, PluginRunner::OnOffer on_offer);
  ReservedPorts reserve_ports(bool serves_store, const std::string& host);
  Async<Findings> reach(std::string host, int port);

  Loop& loop_;
  Node& node_;
  SendToServer send_;
  bool loopback_only_;
  int server_port_ = 0;
  Scope running_;
  Condition freed_;
  bool is_busy_ = false;
  int round_ = 0;  // 0 between tasks
  std::vector<Fd> reserved_;
  // A standalone server may restart, so its jobs' stores are on their node rank 0.
  StoreService store_;
  std::optional<Listener> store_listener_;
};

}  // namespace gpulaunch
