#include "plugins/health/trials.hpp"

#include <numeric>

#include "launcher/sdk/values.hpp"

namespace gpulaunch::health {

const HealthFacts& facts_of(const NodeInfo& node) {
  static const HealthFacts unknown{.why_no_collective = "this node's GPUs could not be read"};
  const auto* facts = node.facts.read<HealthFacts>("health");
  return facts != nullptr ? *facts : unknown;
}

Groups whole_job(const DecideRequest& request) {
  Groups all(1, Group(request.nodes.size()));
  std::iota(all.front().begin(), all.front().end(), 0);
  return all;
}

bool no_network_works(const DecideRequest& request) {
  const auto* verdict = find_by(request.checks, &PluginSummary::plugin, "network");
  if (verdict == nullptr || !verdict->details.contains("networks")) return false;
  return std::ranges::all_of(verdict->details["networks"],
                             [](const Json& network) { return network.at("reaches_all") == false; });
}

Groups hosts_of(const std::vector<NodeInfo>& nodes) {
  Groups hosts;
  std::map<std::string, std::size_t> places;
  const bool one_host =
      std::ranges::all_of(nodes, [&](const NodeInfo& node) { return node.host == nodes.front().host; });
  for (int node = 0; node < std::ssize(nodes); ++node) {
    const auto place = one_host ? hosts.size() : places.emplace(nodes[node].host, hosts.size()).first->second;
    hosts.resize(std::max(hosts.size(), place + 1));
    hosts[place].push_back(node);
  }
  return hosts;
}

PairOutcome Trial::outcome() const {
  if (!suspicions.empty() || find_by(findings, &Finding::severity, Severity::error) != nullptr)
    return PairOutcome::fails;
  return summary.empty() ? PairOutcome::untested : PairOutcome::works;
}

void hold_to_floor(const DecideRequest& request, const char* setting, double figure, const std::string& what,
                   const std::string& host, Findings& findings) {
  const double floor = request.settings.at(setting).get<double>();
  if (figure > 0 && figure < floor)
    findings.push_back(proven({"health.below_floor", Severity::error,
                               text("{} is {:.3g}, and {} is {:g}", what, figure, setting, floor), "", host}));
}

}  // namespace gpulaunch::health
