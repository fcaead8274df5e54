#include "launcher/net/connect.hpp"

#include <netdb.h>

#include "launcher/base/address.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/threads.hpp"

namespace gpulaunch {
namespace {

// Long enough for one lost SYN, short enough that a dead address does not hide a live one for long.
constexpr auto connect_time = 2500ms;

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
  co_await throw_if_cancelled();
  if (error == asio::error::no_descriptors)
    throw std::system_error(EMFILE, std::generic_category(), "cannot make a socket");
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

Strings look_up_host(const std::string& host) {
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

Async<Strings> resolve_host(Loop& loop, std::string host, Instant deadline) {
  if (IpAddress::parse(host)) co_return Strings(1, host);
  if (is_loopback_host(host)) co_return Strings(1, "127.0.0.1");
  const auto look_up = [host] { return look_up_host(host); };
  const auto addresses = co_await call_blocking(loop, look_up, deadline);
  co_return addresses.value_or(Strings());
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

}  // namespace gpulaunch
