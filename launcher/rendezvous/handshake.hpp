// How a connection opens. Each side sends the greeting, a byte that says whether it has a token, and a nonce. The
// client's first frame then proves that it holds the token, and the server's answer proves the same.
#pragma once

#include "launcher/rendezvous/channel.hpp"
#include "launcher/rendezvous/messages.hpp"

namespace gpulaunch {

struct Reception {
  std::optional<message::Welcome> welcome;
  std::string problem;
  bool refused = false;  // by a gpulaunch, so trying again is no use
};

Async<Reception> greet_server(Channel& channel, std::string token, message::Hello hello);
// The caller answers with a Welcome. Nothing for a client that does not get that far.
Async<std::optional<message::Hello>> greet_client(Channel& channel, std::string token);

}  // namespace gpulaunch
