#pragma once

#include "launcher/base/address.hpp"
#include "launcher/base/fd.hpp"

namespace gpulaunch {

// Non-blocking TCP sockets as plain descriptors. All throw std::system_error.
Fd open_socket(const IpAddress& family_of);
// Port 0 picks a free one. An empty address means all of this host's, in both families where it has IPv6.
Fd bind_socket(const std::string& address, int port);
Fd listen_on(const std::string& address, int port);

int local_port(const Fd& socket);
std::string local_address(const Fd& socket);

}  // namespace gpulaunch
