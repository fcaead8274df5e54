#include "launcher/placement/starters.hpp"

#include "launcher/server/server_process.hpp"

namespace gpulaunch {

std::unique_ptr<StartersServer> host_server(const StartOrder& order) {
  if (!order.placement.starter_hosts_server) return nullptr;
  StartersServer::Setup setup{order.env.at(token_variable), order.env};
  setup.env.erase(token_variable);
  for (const int port : ports_for(order.placement.run_id)) {
    try {
      auto server = std::make_unique<StartersServer>(listen_for_nodes("", port), setup);
      server->publish_address();
      return server;
    } catch (const PortBusy&) {
      continue;
    }
  }
  return nullptr;
}

}  // namespace gpulaunch
