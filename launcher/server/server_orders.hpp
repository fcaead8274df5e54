#pragma once

#include "launcher/base/json.hpp"
#include "launcher/base/log.hpp"
#include "launcher/base/text.hpp"
#include "launcher/server/server_process.hpp"

namespace gpulaunch {

// The first line that a server's process reads from its parent.
struct ServerOrders {
  std::string terms;        // empty to take the first node's
  std::vector<char> token;  // which need not be text
  Strings store_clients;
  log::Verbosity verbosity = log::Verbosity::normal;
  bool serves_store = true;
};
GPULAUNCH_JSON(ServerOrders, terms, token, store_clients, verbosity, serves_store)

// As under inetd, its stdin is the listening socket. It reads these orders from its stdout, which is a socket too.
inline Command server_command(const Environment& env, const Fd& listener, const Fd& orders, int errors) {
  return {{"/proc/self/exe", std::string(server_argument)}, env, listener.get(), orders.get(), errors};
}

}  // namespace gpulaunch
