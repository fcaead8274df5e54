#include "launcher/net/socket.hpp"

#include <netinet/in.h>

#include <cerrno>
#include <climits>
#include <system_error>

namespace gpulaunch {
namespace {

constexpr int socket_type = SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK;

void set_option(const Fd& socket, int level, int option, int value) {
  checked(::setsockopt(socket.get(), level, option, &value, sizeof value), "setsockopt");
}

sockaddr_storage socket_name(const Fd& socket) {
  sockaddr_storage name{};
  socklen_t size = sizeof name;
  checked(::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&name), &size), "getsockname");
  return name;
}

bool kernel_has_ipv6() { return static_cast<bool>(Fd(::socket(AF_INET6, socket_type, 0))); }

}  // namespace

Fd open_socket(const IpAddress& family_of) {
  return Fd(checked(::socket(family_of.is_v6() ? AF_INET6 : AF_INET, socket_type, 0), "cannot make a socket"));
}

Fd bind_socket(const std::string& address, int port) {
  const char* const wildcard = address.empty() && kernel_has_ipv6() ? "::" : "0.0.0.0";
  const auto ip = IpAddress::parse(address.empty() ? wildcard : address);
  if (!ip) throw std::system_error(EINVAL, std::generic_category(), address);
  auto socket = open_socket(*ip);
  // A fixed port must not stay blocked by the closed connections of the job before.
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  if (ip->is_v6()) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  const auto name = ip->to_socket(port);
  checked(::bind(socket.get(), reinterpret_cast<const sockaddr*>(&name), sizeof name), "bind");
  return socket;
}

Fd listen_on(const std::string& address, int port) {
  auto socket = bind_socket(address, port);
  // Every worker of the job connects at once; the kernel cuts this down to its own limit.
  checked(::listen(socket.get(), INT_MAX), "listen");
  return socket;
}

int local_port(const Fd& socket) {
  const auto name = socket_name(socket);
  // The port has the same place in both families.
  return ntohs(reinterpret_cast<const sockaddr_in*>(&name)->sin_port);
}

std::string local_address(const Fd& socket) {
  const auto name = socket_name(socket);
  return IpAddress::from_socket(reinterpret_cast<const sockaddr*>(&name)).value_or(IpAddress()).to_string();
}

}  // namespace gpulaunch
