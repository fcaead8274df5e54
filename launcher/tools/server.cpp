#include "launcher/agent/server_link.hpp"
#include "launcher/base/status.hpp"
#include "launcher/process/output.hpp"
#include "launcher/process/signal_fd.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/tools/tools.hpp"
#include "launcher/watch/monitor.hpp"

namespace gpulaunch {
namespace {

Readout read_jobs(const Server& server) {
  Readout readout;
  const auto jobs = server.view("");
  readout.gauges.push_back({"jobs", "Jobs that the server knows", static_cast<double>(jobs.size())});
  for (const auto& job : jobs) {
    readout.gauges.push_back({"phase", "1 for the job's phase", 1, {{"job_id", job.id}, {"phase", job.phase}}});
    readout.gauges.push_back(
        {"attempt", "The last attempt that started, from 0", static_cast<double>(job.attempt), {{"job_id", job.id}}});
    readout.gauges.push_back(
        {"restarts_total", "Restarts after a failure", static_cast<double>(job.restarts), {{"job_id", job.id}}});
    std::map<std::string, int> states;
    for (const auto& node : job.nodes) ++states[node.state];
    for (const auto& [state, count] : states)
      readout.gauges.push_back(
          {"members", "The job's nodes, by state", static_cast<double>(count), {{"job_id", job.id}, {"state", state}}});
  }
  return readout;
}

}  // namespace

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
  std::optional<Monitor> monitor;
  if (const auto& metrics = settings.metrics)
    monitor.emplace(loop, listen_for_nodes(metrics->host, metrics->port.value_or(0)),
                    [&] { return read_jobs(server); });
  Console console;
  OutputPump errors(console, Stream::err);
  log::route_to([&](std::string line) { errors.say(std::move(line)); }, settings.verbosity);
  log::info(text("serving jobs on port {}, {}", server.port(),
                 settings.rendezvous.token.empty() ? "with no token, so anyone who can connect may join them"
                                                   : "to nodes that hold the token"));
  asio::posix::stream_descriptor stop(loop, checked(::dup(signals.get()), "dup"));
  // The jobs are in their nodes, so there is nothing to save.
  stop.async_wait(asio::posix::stream_descriptor::wait_read,
                  [](const ErrorCode& /*error*/) { ::_exit(exit_status::success); });
  loop.run();
  ::_exit(exit_status::internal_error);
}

}  // namespace gpulaunch
