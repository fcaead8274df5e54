#include "launcher/agent/server_link.hpp"

#include <system_error>

#include "launcher/base/log.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/inventory/devices.hpp"
#include "launcher/server/server_process.hpp"

namespace gpulaunch {
namespace {

constexpr auto resolve_time = 25s;
constexpr auto first_notice = 2s;
constexpr auto notice_interval = 30s;
constexpr Duration longest_retry_pause = 500ms;
// A server with thousands of nodes arriving may be slow to greet; one on this host has had its chance much sooner.
constexpr Duration greeting_time = 20s;
constexpr Duration local_greeting_time = 2s;
constexpr Duration regreeting_time = 5s;
// Where our rank 0 may be a slip, the task that has the address may only be slower to start.
constexpr Duration late_host_time = 20s;
constexpr int max_collisions = 8;

}  // namespace

ServerLink::ServerLink(Loop& loop, Reaper& reaper, const Placement& placement, const RendezvousSettings& settings,
                       const Environment& env, Fd listener, StartServer start_server)
    : loop_(loop),
      placement_(placement),
      settings_(settings),
      host_(placement.host),
      port_(placement.port),
      listener_(std::move(listener)),
      start_server_(std::move(start_server)),
      hosting_settled_(placement.one_machine || placement.hosting == Hosting::leave_to_others) {
  if (settings.backend && placement.hosting == Hosting::if_first_in_backend)
    listing_.emplace(loop, reaper, *settings.backend, placement.run_id, env, settings.local_addr);
}

void ServerLink::host(Fd listener) {
  start_server_(std::move(listener));
  is_host_ = true;
}

std::vector<int> ServerLink::possible_ports() const {
  std::vector<int> ports{port_};
  for (const int port : is_host_ ? std::vector<int>() : placement_.other_ports) add_once(ports, port);
  return ports;
}

Async<> ServerLink::resolve() {
  const auto& host = placement_.host;
  const bool own_name = lower(host) == lower(host_name());
  addresses_.clear();
  if (!own_name) addresses_ = co_await resolve_host(loop_, host, Clock::now() + resolve_time);
  // A pod's own service name often resolves only once the pod is ready.
  if (addresses_.empty() && short_host_name(host) == short_host_name(host_name())) addresses_.emplace_back("127.0.0.1");

  const auto nics = std::ranges::all_of(addresses_, is_loopback_address) ? std::vector<Nic>() : read_nics(Tree());
  Strings ours;
  for (const auto& address : addresses_) {
    if (IpAddress::parse(address).value_or(IpAddress()).is_unspecified()) {
      ours.emplace_back("127.0.0.1");
    } else if (is_loopback_address(address) || has_address(nics, address)) {
      ours.push_back(address);
    }
  }
  endpoint_is_ours_ = !ours.empty();
  if (endpoint_is_ours_) addresses_ = std::move(ours);
}

void ServerLink::listen() {
  hosting_settled_ = true;
  for (const int port : possible_ports()) {
    try {
      host(listen_for_nodes(placement_.loopback_only ? placement_.host : "", port));
      port_ = port;
      break;
    } catch (const PortBusy&) {
      continue;
    }
  }
  // Another node of this job may have got there first. If it is anything else, connect() will say so.
  port_was_busy_ = !is_host_;
}

// Where there are several ports, what answers on one may be another job.
Async<ServerConnection> ServerLink::dial(Duration timeout) {
  const Strings targets = listens_in_doubt() ? Strings{"127.0.0.1"} : addresses_;
  const Credentials credentials{settings_.token, {placement_.run_id, id_, ++dials_}};
  const auto ports = possible_ports();
  ServerConnection first;
  for (const int port : ports) {
    auto connection = co_await dial_server(loop_, targets, port, credentials, timeout);
    if (ports.size() == 1) co_return connection;
    if (connection.channel && connection.welcome.run_id == placement_.run_id) {
      port_ = port;
      co_return connection;
    }
    if (first.problem.empty()) first.problem = connection.channel ? "another job listens there" : connection.problem;
    first.nobody_listens = first.nobody_listens || connection.nobody_listens;
  }
  co_return first;
}

void ServerLink::follow(Listing::Found found) {
  host_ = std::move(found.host);
  addresses_ = std::move(found.addresses);
  port_ = found.port;
  endpoint_is_ours_ = hosting_settled_ = static_cast<bool>(found.listener);
  if (found.listener) host(std::move(found.listener));
}

Async<ServerConnection> ServerLink::dial_listed(Instant deadline) {
  ServerConnection connection;
  if (!is_host_) {
    auto found = co_await listing_->find_or_host(deadline);
    connection.problem = found.problem.empty() ? "it lists no server" : found.problem;
    follow(std::move(found));
    if (port_ == 0) co_return connection;
  }
  connection = co_await dial(greeting_time);
  if (addresses_.empty()) connection.problem = "it lists no address that leads there. Give it --local-addr";
  if (connection.channel && connection.welcome.run_id != placement_.run_id) {
    connection.channel.reset();
    connection.problem = "another job listens there";
  }
  if (connection.channel) addresses_.assign(1, connection.channel->peer_address());
  if (!connection.channel && !connection.refused && !is_host_)
    co_await listing_->doubt(connection.nobody_listens, deadline);
  co_return connection;
}

Async<ServerConnection> ServerLink::dial_endpoint(Instant deadline, bool is_early_try) {
  if (!hosting_settled_) {
    co_await host_if_ours(deadline);
  } else if (!is_host_ || placement_.one_machine) {
    co_await resolve();
  }
  // A stranger that never answers must not hide the next port for long.
  const bool is_brief = port_was_busy_ || (!placement_.other_ports.empty() && is_early_try);
  co_return co_await dial(is_brief ? local_greeting_time : greeting_time);
}

Async<> ServerLink::withdraw() {
  if (listing_) co_await listing_->withdraw();
}

Async<> ServerLink::host_if_ours(Instant deadline) {
  if (listener_) host(std::move(listener_));
  if (hosting_settled_) co_return;
  if (listing_) {
    auto found = co_await listing_->find_or_host(deadline);
    co_return follow(std::move(found));
  }
  co_await resolve();
  if (endpoint_is_ours_ || (placement_.hosting == Hosting::always && placement_.one_command)) {
    listen();
  } else if (placement_.hosting == Hosting::always) {
    // The address may be forwarded to us. If a server already answers there, we are a second node rank 0.
    const auto other = co_await dial(local_greeting_time);
    hosting_settled_ = other.channel || other.refused;
    const auto patience = std::min(late_host_time, from_seconds(settings_.join_seconds / 2));
    if (!hosting_settled_ && (placement_.rank_doubt.empty() || Clock::now() >= made_ + patience)) listen();
  }
}

Async<ServerConnection> ServerLink::reconnect() {
  // A standalone server may come back at another address, and a name server's outage must not hide the old one.
  const auto known = addresses_;
  if (!is_host_ && !listing_) co_await resolve();
  if (addresses_.empty()) addresses_ = known;
  const Credentials credentials{settings_.token, {placement_.run_id, id_, ++dials_}};
  const auto targets = listens_in_doubt() ? Strings(1, "127.0.0.1") : addresses_;
  const auto connection = co_await dial_server(loop_, targets, port_, credentials, regreeting_time);
  if (listing_ && !is_host_ && !connection.channel) {
    auto successor = co_await listing_->find_successor();
    if (successor.port != 0) follow(std::move(successor));
  }
  co_return connection;
}

std::string ServerLink::describe_wait() const {
  if (listing_)
    return port_ == 0 ? listing_->name() : text("the server at {}, which {} lists", endpoint(), listing_->name());
  const bool by_rank = placement_.hosting == Hosting::leave_to_others && placement_.node_rank;
  return text("{} to listen at {}", by_rank ? "node rank 0" : "the node with that address", endpoint());
}

Async<ServerConnection> ServerLink::connect(Instant deadline) {
  auto next_notice = Clock::now() + first_notice;
  int collisions = 0;
  for (Duration pause = 5ms;; pause = std::min(2 * pause, longest_retry_pause)) {
    auto dialling = listing_ ? dial_listed(deadline) : dial_endpoint(deadline, pause < longest_retry_pause);
    const auto connection = co_await std::move(dialling);
    if (connection.channel) {
      if (connection.welcome.release != GPULAUNCH_VERSION)
        throw LaunchError(exit_status::job_broken, describe_releases(connection.welcome.release, GPULAUNCH_VERSION));
      port_was_busy_ = false;
      co_return connection;
    }
    if (connection.refused)
      throw LaunchError(exit_status::job_broken,
                        text("the job at {} refused this node: {}", endpoint(), connection.problem));
    if (port_was_busy_) {
      // Two nodes that begin to listen at the same moment can both be turned down.
      if (!connection.nobody_listens || ++collisions > max_collisions) throw PortBusy(placement_.port);
      log::debug(text("port {} is busy, and nothing listens there", port_));
      hosting_settled_ = false;
      co_await pause_for(loop_, 1ms * (random_number() % 200));
      continue;
    }
    if (Clock::now() >= deadline) {
      throw LaunchError(exit_status::job_broken,
                        text("the job did not form within {:g} s: cannot reach {} ({})", settings_.join_seconds,
                             listing_ ? describe_wait() : endpoint(), connection.problem));
    }
    if (Clock::now() >= next_notice) {
      log::info(text("waiting for {} ({})", describe_wait(), connection.problem));
      next_notice = Clock::now() + notice_interval;
    }
    co_await pause_for(loop_, pause);
  }
}

}  // namespace gpulaunch
