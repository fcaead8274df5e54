#pragma once

#include <memory>

#include "launcher/base/text.hpp"
#include "launcher/net/channel.hpp"

namespace gpulaunch {

struct Connection {
  std::shared_ptr<Channel> channel;  // null when it failed
  std::string problem;
  bool nobody_listens = false;
};

// Numeric addresses, IPv4 first. Blocks.
Strings look_up_host(const std::string& host);
// The same; empty when the name does not resolve by the deadline.
Async<Strings> resolve_host(Loop& loop, std::string host, Instant deadline);
// Tries each address in turn.
Async<Connection> connect_to(Loop& loop, Strings addresses, int port);

}  // namespace gpulaunch
