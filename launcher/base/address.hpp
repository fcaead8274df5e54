#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace gpulaunch {

class IpAddress {
 public:
  // Both read an IPv4-mapped IPv6 address as the IPv4 address it stands for.
  static std::optional<IpAddress> parse(std::string_view source);
  static std::optional<IpAddress> from_socket(const sockaddr* address);

  [[nodiscard]] bool is_v6() const { return v6_; }
  [[nodiscard]] int bits() const { return v6_ ? 128 : 32; }
  [[nodiscard]] bool is_loopback() const;
  [[nodiscard]] bool is_link_local() const;
  [[nodiscard]] bool is_unspecified() const;
  // The prefix length that this address gives as a netmask.
  [[nodiscard]] int set_bits() const;
  [[nodiscard]] IpAddress masked(int prefix) const;
  [[nodiscard]] std::string to_string() const;
  [[nodiscard]] sockaddr_storage to_socket(int port) const;
  bool operator==(const IpAddress&) const = default;

 private:
  static IpAddress from_v6(const void* bytes);

  bool v6_ = false;
  std::array<std::uint8_t, 16> bytes_{};
};

struct Subnet {
  IpAddress network;
  int prefix = 0;

  // ADDRESS/PREFIX, or one address.
  static std::optional<Subnet> parse(std::string_view source);
  [[nodiscard]] bool holds(const IpAddress& address) const { return address.masked(prefix) == network; }
  [[nodiscard]] std::string to_string() const;
};

bool is_loopback_address(std::string_view address);
// True for "localhost" too. Looks no name up.
bool is_loopback_host(std::string_view host);
// In lower case, without its domain or the number of a node that shares it.
std::string short_host_name(std::string_view host);
// With brackets around an IPv6 address, so that a port can follow.
std::string bracketed_host(std::string_view host);
std::string host_and_port(std::string_view host, int port);

}  // namespace gpulaunch
