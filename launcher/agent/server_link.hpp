#pragma once

#include <memory>
#include <optional>
#include "launcher/backends/listing.hpp"
#include "launcher/model/placement.hpp"
#include "launcher/protocol/handshake.hpp"

namespace gpulaunch {

// Finds the job's rendezvous server, or has it started here.
class ServerLink {
 public:
  using StartServer = std::function<void(Fd listener)>;

  // `listener` is set for the node that hosts a job on one machine.
  ServerLink(Loop& loop, Reaper& reaper, const Placement& placement, const RendezvousSettings& settings,
             const Environment& env, Fd listener, StartServer start_server);

  // Starts the server, if it falls to this node. May be repeated: a name can take a while to resolve.
  Async<> host_if_ours(Instant deadline);
  // Keeps trying until the deadline, and says what it is waiting for. Throws LaunchError.
  Async<ServerConnection> connect(Instant deadline);
  // One try, for a node whose job has formed.
  Async<ServerConnection> reconnect();
  // Takes our server out of the user's etcd or file.
  Async<> withdraw();

  [[nodiscard]] int port() const { return port_; }
  // We listen because we are node rank 0, yet the others were told to dial an address that is not ours.
  [[nodiscard]] bool listens_in_doubt() const { return is_host_ && !endpoint_is_ours_; }

 private:
  [[nodiscard]] std::string endpoint() const { return host_and_port(host_, port_); }
  Async<> resolve();
  void follow(Listing::Found found);
  Async<ServerConnection> dial_listed(Instant deadline);
  Async<ServerConnection> dial_endpoint(Instant deadline, bool is_early_try);
  [[nodiscard]] std::string describe_wait() const;
  void listen();
  void host(Fd listener);
  [[nodiscard]] std::vector<int> possible_ports() const;
  Async<ServerConnection> dial(Duration timeout);

  Loop& loop_;
  const Placement& placement_;
  const RendezvousSettings& settings_;
  std::optional<Listing> listing_;
  std::string host_;
  int port_;
  MemberId id_ = random_number();
  Instant made_ = Clock::now();
  int dials_ = 0;
  Fd listener_;
  StartServer start_server_;
  bool is_host_ = false;
  Strings addresses_;
  bool endpoint_is_ours_ = false;
  bool hosting_settled_ = false;
  bool port_was_busy_ = false;
};

}  // namespace gpulaunch
