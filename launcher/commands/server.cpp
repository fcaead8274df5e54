#include "launcher/server/server.hpp"
#include "launcher/base/status.hpp"
#include "launcher/commands/commands.hpp"
#include "launcher/process/outputs.hpp"
#include "launcher/process/signal_fd.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/report/metrics.hpp"
#include "launcher/server/server_process.hpp"

namespace gpulaunch {

void serve_jobs(const Settings& settings) {
  const auto endpoint = settings.rendezvous.endpoint.value_or(HostPort());
  if (!endpoint.host.empty() && !IpAddress::parse(endpoint.host) && !is_loopback_host(endpoint.host))
    throw UsageError(
        text("--rdzv-endpoint: the server listens on an address, such as 0.0.0.0, and '{}' is a name", endpoint.host));
  raise_descriptor_limit();
  block_signals({SIGPIPE});
  // PID 1 gets no signal that it does not ask for.
  const SignalFd signals(settings.workers.stop_signals);
  Loop loop(1);
  auto listener =
      listen_for_nodes(IpAddress::parse(endpoint.host) || endpoint.host.empty() ? endpoint.host : "127.0.0.1",
                       endpoint.port.value_or(default_rendezvous_port));
  const Server server(loop, std::move(listener), std::nullopt, settings.rendezvous.token, {});
  std::optional<MetricsServer> metrics_server;
  if (const auto& metrics = settings.metrics)
    metrics_server.emplace(loop, listen_for_nodes(metrics->host, metrics->port.value_or(0)), settings.rendezvous.token,
                           [&] { return server_metrics(server.view("")); });
  Console console;
  const Outputs outputs(loop, console);
  log::info(text("serving jobs on port {}, {}", server.port(),
                 settings.rendezvous.token.empty() ? "with no token, so anyone who can connect may join them"
                                                   : "to nodes that hold the token"));
  asio::posix::stream_descriptor stop(loop, signals.duplicate());
  // The jobs are in their nodes, so there is nothing to save.
  stop.async_wait(asio::posix::stream_descriptor::wait_read,
                  [](const ErrorCode& /*error*/) { ::_exit(exit_status::success); });
  loop.run();
  ::_exit(exit_status::internal_error);
}

}  // namespace gpulaunch
