// A transfer through the job's own UCX, under the workers' variables.
#pragma once

#include "launcher/sdk/plugin.hpp"
#include "plugins/network/facts.hpp"

namespace gpulaunch::network {

inline constexpr const char* ucx_soname = "libucp.so.0";

struct UcxResult {
  std::string version;
  Strings lanes;  // "rc_verbs/mlx5_0:1"
  bool whole = false;
};
GPULAUNCH_JSON(UcxResult, version, lanes, whole)

// To the next host of a ring and from the previous one. Needs a process of its own: see isolated.hpp. Nothing when a
// node did not take part; throws when UCX gives an error.
std::optional<UcxResult> transfer_over_ucx(const Exchange& exchange);
// Reads a round of those. No I/O.
DecideReply assess_ucx(const std::vector<Host>& hosts, const PluginRound& round);

}  // namespace gpulaunch::network
