#include "launcher/base/address.hpp"

#include <arpa/inet.h>
#include <netinet/in.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "launcher/base/text.hpp"

namespace gpulaunch {

IpAddress IpAddress::from_v6(const void* bytes) {
  in6_addr raw{};
  std::memcpy(&raw, bytes, sizeof raw);
  IpAddress address;
  address.v6_ = !IN6_IS_ADDR_V4MAPPED(&raw);
  std::memcpy(address.bytes_.data(), &raw.s6_addr[address.v6_ ? 0 : 12], address.v6_ ? 16 : 4);
  return address;
}

std::optional<IpAddress> IpAddress::parse(std::string_view source) {
  const std::string without_zone(source.substr(0, source.find('%')));
  IpAddress address;
  if (::inet_pton(AF_INET, without_zone.c_str(), address.bytes_.data()) == 1) return address;
  if (::inet_pton(AF_INET6, without_zone.c_str(), address.bytes_.data()) == 1) return from_v6(address.bytes_.data());
  return std::nullopt;
}

std::optional<IpAddress> IpAddress::from_socket(const sockaddr* address) {
  if (address == nullptr) return std::nullopt;
  if (address->sa_family == AF_INET6) return from_v6(&reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr);
  if (address->sa_family != AF_INET) return std::nullopt;
  IpAddress result;
  std::memcpy(result.bytes_.data(), &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, 4);
  return result;
}

bool IpAddress::is_loopback() const { return v6_ ? set_bits() == 1 && bytes_[15] == 1 : bytes_[0] == 127; }

bool IpAddress::is_link_local() const {
  return v6_ ? bytes_[0] == 0xfe && (bytes_[1] & 0xc0U) == 0x80 : bytes_[0] == 169 && bytes_[1] == 254;
}

bool IpAddress::is_unspecified() const { return set_bits() == 0; }

int IpAddress::set_bits() const {
  int count = 0;
  for (const auto byte : bytes_) count += std::popcount(byte);
  return count;
}

IpAddress IpAddress::masked(int prefix) const {
  IpAddress result = *this;
  for (auto& byte : result.bytes_) {
    byte &= static_cast<std::uint8_t>(0xff00U >> std::clamp(prefix, 0, 8));
    prefix -= 8;
  }
  return result;
}

std::string IpAddress::to_string() const {
  std::array<char, INET6_ADDRSTRLEN> buffer{};
  return ::inet_ntop(v6_ ? AF_INET6 : AF_INET, bytes_.data(), buffer.data(), buffer.size());
}

sockaddr_storage IpAddress::to_socket(int port) const {
  sockaddr_storage storage{};
  if (v6_) {
    sockaddr_in6 address{.sin6_family = AF_INET6, .sin6_port = htons(port)};
    std::memcpy(&address.sin6_addr, bytes_.data(), 16);
    std::memcpy(&storage, &address, sizeof address);
  } else {
    sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port)};
    std::memcpy(&address.sin_addr, bytes_.data(), 4);
    std::memcpy(&storage, &address, sizeof address);
  }
  return storage;
}

std::optional<Subnet> Subnet::parse(std::string_view source) {
  const auto slash = source.find('/');
  const auto address = IpAddress::parse(source.substr(0, slash));
  if (!address) return std::nullopt;
  const auto prefix = slash == std::string_view::npos ? address->bits() : parse_integer(source.substr(slash + 1));
  if (!prefix || *prefix < 0 || *prefix > address->bits()) return std::nullopt;
  return Subnet{address->masked(static_cast<int>(*prefix)), static_cast<int>(*prefix)};
}

std::string Subnet::to_string() const { return text("{}/{}", network.to_string(), prefix); }

bool is_loopback_address(std::string_view address) {
  const auto parsed = IpAddress::parse(address);
  return parsed && parsed->is_loopback();
}

bool is_loopback_host(std::string_view host) { return lower(host) == "localhost" || is_loopback_address(host); }

std::string short_host_name(std::string_view host) { return lower(host.substr(0, host.find_first_of(".#"))); }

std::string bracketed_host(std::string_view host) {
  return contains(host, ":") ? text("[{}]", host) : std::string(host);
}

std::string host_and_port(std::string_view host, int port) { return text("{}:{}", bracketed_host(host), port); }

}  // namespace gpulaunch
