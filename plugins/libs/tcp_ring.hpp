// Each node of a group sends checked data to the next, over each of several networks. For probes alone.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "launcher/sdk/plugin.hpp"

namespace gpulaunch::tcp_ring {

struct RingTask {
  Strings addresses;  // this node's, one for each network, in the same order on every node
  double connect_seconds = 2;
  std::size_t max_block = 256U << 10U;  // blocks double up to this, or until one takes long enough to time
  int samples = 1;                      // of the last size
};
GPULAUNCH_JSON(RingTask, addresses, connect_seconds, max_block, samples)

// From this node to the next, on one network.
struct Link {
  std::string target;
  std::string source;  // the address that the route gave us
  std::string error;
  std::uint64_t bytes = 0;
  std::uint64_t wrong_words = 0;
  double bits_per_second = 0;

  [[nodiscard]] bool works() const { return error.empty() && wrong_words == 0 && bytes > 0; }
};
GPULAUNCH_JSON(Link, target, source, error, bytes, wrong_words, bits_per_second)

// Empty when a node of the group did not take part.
std::vector<Link> run(const RingTask& task, const Exchange& exchange, Instant deadline);

// Above this, one TCP stream measures the processor and not the link.
inline constexpr double one_stream_ceiling = 5e9;

}  // namespace gpulaunch::tcp_ring
