// How a connection opens. Each side sends the greeting, a byte that says whether it has a token, and a nonce. The
// client's first frame then proves that it holds the token, and the server's answer proves the same.
#pragma once

#include "launcher/net/connect.hpp"
#include "launcher/protocol/messages.hpp"

namespace gpulaunch {

struct Credentials {
  std::string token;
  message::Hello hello;
};

struct ServerConnection : Connection {
  bool refused = false;  // by a gpulaunch, so trying again is no use
  message::Welcome welcome;
};

// Connects, and then makes the handshake.
Async<ServerConnection> dial_server(Loop& loop, Strings addresses, int port, Credentials credentials,
                                    Duration greeting_time);
// The caller answers with a Welcome. Nothing for a client that does not get that far.
Async<std::optional<message::Hello>> greet_client(Channel& channel, std::string token);

}  // namespace gpulaunch
