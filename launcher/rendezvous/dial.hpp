#pragma once

#include <memory>
#include <string>

#include "launcher/base/async.hpp"
#include "launcher/base/text.hpp"
#include "launcher/rendezvous/channel.hpp"

namespace gpulaunch {

// Numeric addresses of both families, IPv4 first; none when the name does not resolve by the deadline.
// Numbers and "localhost" need no name service.
Async<Strings> resolve_host(Loop& loop, std::string host, Instant deadline);

struct Connection {
  std::shared_ptr<Channel> channel;  // null on failure
  std::string problem;
  bool stranger = false;  // something accepted the connection, and it is not a gpulaunch server
};

// The first address that accepts a TCP connection.
Async<Connection> connect_to(Loop& loop, Strings addresses, int port);
// The same, and exchanges greetings. Throws LaunchError when the server speaks another version of the protocol.
Async<Connection> dial_server(Loop& loop, Strings addresses, int port, Duration greeting_time);

}  // namespace gpulaunch
