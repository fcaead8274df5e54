#include "launcher/server/server_process.hpp"

#include <sys/prctl.h>
#include <boost/asio/post.hpp>
#include <boost/asio/read_until.hpp>
#include "launcher/base/ranges.hpp"
#include "launcher/net/socket.hpp"
#include "launcher/protocol/wire.hpp"
#include "launcher/server/server.hpp"
#include "launcher/server/server_orders.hpp"

namespace gpulaunch {
namespace {

constexpr auto agents_leaving_time = 5s;

// Nothing once the parent has closed its end.
Async<std::optional<std::string>> next_order(asio::posix::stream_descriptor& agent, std::string& unread) {
  ErrorCode error;
  const auto size = co_await asio::async_read_until(agent, asio::dynamic_buffer(unread), '\n', into(error));
  if (error) co_return std::nullopt;
  co_return std::exchange(unread, unread.substr(size)).substr(0, size - 1);
}

Async<> obey_parent(Loop& loop, Fd listener) {
  asio::posix::stream_descriptor agent(loop, STDOUT_FILENO);
  std::string unread;
  const auto first = co_await next_order(agent, unread);
  const auto orders = parse_json(first.value()).get<ServerOrders>();
  log::set_verbosity(orders.verbosity);
  const auto terms = orders.terms.empty() ? std::nullopt : std::optional(wire::read_terms(orders.terms));
  Server server(loop, std::move(listener), terms, {orders.token.begin(), orders.token.end()},
                collect(orders.store_clients, [](const std::string& subnet) { return Subnet::parse(subnet).value(); }));
  if (!terms) {
    server.await_own_job(orders.serves_store);
    const int status = co_await server.job_status();
    write_all(STDOUT_FILENO, text("{}\n", status));
  }
  // Each is for say_if_store_is_unused.
  while (const auto line = co_await next_order(agent, unread)) {
    if (!server.store_was_used()) log::info(*line);
  }
  co_await server.wait_for_end();
  co_await server.wait_for_agents_to_leave(Clock::now() + agents_leaving_time);
  ::_exit(exit_status::success);
}

}  // namespace

Fd listen_for_nodes(const std::string& address, int port) {
  try {
    return listen_on(address, port);
  } catch (const std::system_error& error) {
    if (error.code() == std::errc::address_in_use) throw PortBusy(port);
    throw LaunchError(exit_status::job_broken, text("cannot listen on port {}: {}", port, error.code().message()));
  }
}

ServerProcess::ServerProcess(Loop& loop, Reaper& reaper, Outputs& outputs, Fd listener, const Setup& setup)
    : reaper_(reaper) {
  auto [ours, theirs] = make_socket_pair();
  auto errors = make_output_pipe(std::nullopt);
  set_nonblocking(errors.write.get());
  child_.emplace(reaper, server_command(setup.env, listener, theirs, errors.write.get()), [this, &loop] {
    if (!orders_) return;
    asio::post(loop, [how = child_->status()->describe()] {
      throw LaunchError(exit_status::job_broken, "the rendezvous server " + how);
    });
  });
  outputs[Stream::err].add({.from = std::move(errors.read)});
  orders_ = std::move(ours);
  theirs.reset();
  const ServerOrders orders{wire::encode(setup.terms),
                            {setup.token.begin(), setup.token.end()},
                            collect(setup.store_clients, &Subnet::to_string),
                            setup.verbosity};
  write_all(orders_.get(), dump_json(orders) + '\n');
}

void ServerProcess::say_if_store_is_unused(const std::string& line) { write_all(orders_.get(), line + '\n'); }

Async<> ServerProcess::finish(Instant deadline) {
  orders_.reset();
  while (!child_->status() && Clock::now() < deadline) co_await reaper_.changes().wait(deadline);
}

void serve_hosted_job() {
  // A scheduler may signal every process of a job, and the server must outlast the workers.
  sigset_t all;
  ::sigfillset(&all);
  ::sigprocmask(SIG_BLOCK, &all, nullptr);
  ::prctl(PR_SET_NAME, "gl-server");
  raise_descriptor_limit();
  // Our stderr does not block. A line that does not fit is dropped.
  const log::Redirection log(
      [](const std::string& line) { std::ignore = ::write(STDERR_FILENO, line.data(), line.size()); });
  Loop loop(1);
  start(loop, obey_parent(loop, Fd(STDIN_FILENO)));
  try {
    loop.run();
  } catch (const std::exception& error) {
    log::error(text("in the rendezvous server, {}", as_launch_error(error).what()));
  }
  ::_exit(exit_status::internal_error);
}

}  // namespace gpulaunch
