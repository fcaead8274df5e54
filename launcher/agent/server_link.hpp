#pragma once

#include <memory>
#include <optional>

#include "launcher/placement/placement.hpp"
#include "launcher/rendezvous/dial.hpp"
#include "launcher/rendezvous/server.hpp"

namespace gpulaunch {

// Finds the job's rendezvous server, or becomes it.
class ServerLink {
 public:
  // `listener` is set for the node that hosts a job on one machine.
  ServerLink(Loop& loop, const Placement& placement, message::Terms terms, const RendezvousSettings& settings,
             Fd listener);

  // Starts the server, if it falls to this node. May be repeated: a name can take a while to resolve.
  Async<> host_if_ours();
  // Keeps trying until the deadline, and says what it is waiting for. Throws LaunchError.
  Async<Connection> connect(Instant deadline);
  // One try, for a node whose job has formed.
  Async<Connection> reconnect();

  // Null unless this node hosts it.
  Server* server() { return server_ ? &*server_ : nullptr; }
  [[nodiscard]] std::string endpoint() const { return host_and_port(placement_.host, port_); }
  [[nodiscard]] int port() const { return port_; }
  // We listen because we are node rank 0, yet the others were told to dial an address that is not ours.
  [[nodiscard]] bool listens_in_doubt() const { return server_ && !endpoint_is_ours_; }

 private:
  Async<> resolve();
  void listen();
  [[nodiscard]] std::vector<int> possible_ports() const;
  Async<Connection> dial(Duration patience);

  Loop& loop_;
  const Placement& placement_;
  message::Terms terms_;
  const RendezvousSettings& settings_;
  int port_;
  MemberId id_ = random_number();
  int dials_ = 0;
  std::optional<Server> server_;
  Strings addresses_;
  bool endpoint_is_ours_ = false;
  bool hosting_settled_ = false;
  bool port_was_busy_ = false;
};

// Throws LaunchError, which names a busy port.
Fd listen_for_nodes(const std::string& address, int port);

}  // namespace gpulaunch
