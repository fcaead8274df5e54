#pragma once

#include <memory>

#include "launcher/base/text.hpp"
#include "launcher/rendezvous/channel.hpp"
#include "launcher/rendezvous/messages.hpp"

namespace gpulaunch {

struct Connection {
  std::shared_ptr<Channel> channel;  // null when it failed
  std::string problem;
  bool refused = false;  // by a gpulaunch, for its version or its token
  bool nobody_listens = false;
  message::Welcome welcome;
};

struct Caller {
  std::string token;
  message::Hello hello;
};

// Numeric addresses, IPv4 first. Empty when the name does not resolve by the deadline.
Async<Strings> resolve_host(Loop& loop, std::string host, Instant deadline);
// Tries each address in turn.
Async<Connection> connect_to(Loop& loop, Strings addresses, int port);
// The same, and then the handshake.
Async<Connection> dial_server(Loop& loop, Strings addresses, int port, Caller caller, Duration greeting_time);

}  // namespace gpulaunch
