// Runs a transport library in a process of its own, since they abort and hang. For probes alone.
#pragma once

#include "launcher/sdk/plugin.hpp"

namespace gpulaunch::network {

struct Isolated {
  Json result;
  std::string problem;  // instead of a result; empty when it was another node that did not take part
};
GPULAUNCH_JSON(Isolated, result, problem)

// The work gets `seconds` before its exchange, and as long again after it. It may return null.
Isolated run_isolated(const std::function<Json(const Exchange&)>& work, const Exchange& exchange, double seconds);
// A round's results in the form above. A probe that broke has a problem.
std::vector<Isolated> isolated_results(const PluginRound& round);

// Every word depends on its place, so lost, repeated and reordered bytes all show.
std::vector<std::uint32_t> test_pattern(std::uint32_t seed, std::size_t words);

}  // namespace gpulaunch::network
