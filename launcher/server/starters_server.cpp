#include "launcher/server/starters_server.hpp"

#include <sys/wait.h>

#include <csignal>

#include "launcher/base/ranges.hpp"
#include "launcher/net/socket.hpp"
#include "launcher/server/server_orders.hpp"
#include "launcher/server/server_process.hpp"

namespace gpulaunch {

StartersServer::StartersServer(Fd listener, const Setup& setup)
    : address_{.port = local_port(listener), .token = setup.token, .slurm_job = value_of(setup.env, "SLURM_JOB_ID")},
      scratch_(setup.env, scratch_prefix) {
  auto [ours, theirs] = make_socket_pair();
  pid_ = spawn(server_command(setup.env, listener, theirs, errors_.descriptor()));
  orders_ = std::move(ours);
  const ServerOrders orders{
      .token = {setup.token.begin(), setup.token.end()},
      .store_clients = collect(setup.store_clients.value_or(std::vector<Subnet>()), &Subnet::to_string),
      .serves_store = setup.store_clients.has_value()};
  write_all(orders_.get(), dump_json(orders) + '\n');
}

void StartersServer::publish_address() { save_job_address(scratch_.make(), address_); }

StartersServer::~StartersServer() {
  scratch_.remove();
  // A keeper or a Reaper may have reaped it, and its number may then be another process's.
  if (::waitpid(pid_, nullptr, WNOHANG) == 0) {
    ::kill(pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }
  if (const auto last = errors_.text(); !last.empty()) write_all(STDERR_FILENO, last + '\n');
}

std::optional<int> StartersServer::job_status() {
  const auto status = parse_integer(LineReader(orders_.get()).next(Clock::now() + 200ms).value_or(""));
  return status ? std::optional(static_cast<int>(*status)) : std::nullopt;
}

}  // namespace gpulaunch
