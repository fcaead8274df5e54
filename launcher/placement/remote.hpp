// What the ssh starter and the gpulaunch at the other end say to each other. Nothing of the user's, and no token, is on
// a command line: ssh runs one fixed script, and all else goes over its stdin. After the order, each byte there is a
// signal, and its end is the starter's death.
#pragma once

#include "launcher/base/fd.hpp"
#include "launcher/placement/place.hpp"

namespace gpulaunch::remote {

inline constexpr std::string_view identity_argument = "--internal-identity";
inline constexpr std::string_view node_argument = "--internal-node";
inline constexpr std::string_view wants_program = "gpulaunch is missing";
// Followed by SSH_CONNECTION.
inline constexpr std::string_view ready = "gpulaunch is ready: ";

// Followed by 1 or 0, in answer to an Invitation.
inline constexpr std::string_view reaches_server = "gpulaunch reaches the server: ";

// Reads "IDENTITY SIZE" and our path. Runs the same build from there or from a cache, or else asks for it.
std::string bootstrap_command();
std::string own_program();
std::string identity_of(std::string_view program);

// Comes before the order, and asks whether the node can reach a server in the starter. Port 0 asks nothing.
struct Invitation {
  std::string host;
  int port = 0;
  std::string token;
};
std::string encode(const Invitation& invitation);

struct Order {
  std::string directory;
  SshNode node;
  Strings words;
  Environment env;
  std::string callers_files;
};
std::string encode(const Order& order);

// At the other end: takes the order's directory and environment, and leaves stdin in `control`. Throws LaunchError.
Order accept_order(Fd& control);

}  // namespace gpulaunch::remote
