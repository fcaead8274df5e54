#include "launcher/rendezvous/dial.hpp"

#include <netdb.h>

#include "launcher/base/address.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/rendezvous/handshake.hpp"
#include "launcher/rendezvous/wire.hpp"

namespace gpulaunch {
namespace {

// Long enough for one lost SYN, short enough that a dead address does not hide a live one for long.
constexpr auto connect_time = 2500ms;

Strings look_up(const std::string& host) {
  Strings addresses;
  // One family at a time: some name servers fail the whole look-up when one family has no answer.
  for (const int family : {AF_INET, AF_INET6}) {
    const addrinfo hints{.ai_family = family, .ai_socktype = SOCK_STREAM};
    addrinfo* first = nullptr;
    if (::getaddrinfo(host.c_str(), nullptr, &hints, &first) != 0) continue;
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> list(first, ::freeaddrinfo);
    for (const auto* entry = first; entry != nullptr; entry = entry->ai_next) {
      if (const auto address = IpAddress::from_socket(entry->ai_addr)) add_once(addresses, address->to_string());
    }
  }
  return addresses;
}

Async<Connection> connect_to_one(Loop& loop, std::string address, int port) {
  ErrorCode error;
  const Tcp::endpoint endpoint(asio::ip::make_address(address, error), port);
  Tcp::socket socket(loop);
  Alarm alarm(loop);
  alarm.set(Clock::now() + connect_time, [&socket] { socket.close(); });
  if (!error) co_await socket.async_connect(endpoint, into(error));
  // Dialling a free local port again and again ends with the kernel picking that port for our own end.
  if (!error && socket.local_endpoint(error) == endpoint) {
    socket.set_option(Tcp::socket::linger(true, 0), error);
    error = asio::error::connection_refused;
  }
  Connection connection;
  if (error) {
    connection.nobody_listens = error == asio::error::connection_refused;
    connection.problem = error == asio::error::operation_aborted ? "no answer" : lower(error.message());
  } else {
    connection.channel = std::make_shared<Channel>(loop, std::move(socket));
  }
  co_return connection;
}

}  // namespace

Async<Strings> resolve_host(Loop& loop, std::string host, Instant deadline) {
  const auto addresses = std::make_shared<Strings>();
  if (IpAddress::parse(host)) {
    addresses->push_back(host);
  } else if (is_loopback_host(host)) {
    addresses->emplace_back("127.0.0.1");
  } else {
    const std::function<void()> work = [addresses, host] { *addresses = look_up(host); };
    const bool answered = co_await run_blocking(loop, work, deadline);
    if (!answered) co_return Strings();
  }
  co_return *addresses;
}

Async<Connection> connect_to(Loop& loop, Strings addresses, int port) {
  Connection connection;
  connection.problem = "the name does not resolve";
  for (const auto& address : addresses) {
    connection = co_await connect_to_one(loop, address, port);
    if (connection.channel) break;
  }
  co_return connection;
}

Async<Connection> dial_server(Loop& loop, Strings addresses, int port, Caller caller, Duration greeting_time) {
  auto connection = co_await connect_to(loop, std::move(addresses), port);
  if (!connection.channel) co_return connection;
  connection.channel->close_at(Clock::now() + greeting_time);
  const auto reception = co_await greet_server(*connection.channel, caller.token, caller.hello);
  connection.channel->stay_open();
  connection.channel->limit_frames(wire::max_leader_frame);
  if (!reception.welcome) connection.channel.reset();
  connection.welcome = reception.welcome.value_or(message::Welcome());
  connection.problem = reception.problem;
  connection.refused = reception.refused;
  co_return connection;
}

}  // namespace gpulaunch
