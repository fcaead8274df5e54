// Chooses every host's RDMA ports together, from what reached what. No I/O.
#pragma once

#include "launcher/sdk/hooks.hpp"
#include "plugins/network/facts.hpp"
#include "plugins/network/verbs.hpp"

namespace gpulaunch::network {

// A port with one of its addresses.
struct Endpoint {
  const RdmaPort* port = nullptr;
  std::optional<Gid> gid;

  // "mlx5_0:1", or "mlx5_0:1 (GID 3, 10.0.0.1)"
  [[nodiscard]] std::string label() const;
};

// What the transfers around the ring of hosts showed. Link i runs from host i to the next.
struct RailTrials {
  std::vector<EndpointPairs> working;
  bool complete = true;  // every host took part in every round
  bool all_worked = true;
  Strings problems;  // on a host itself
  Strings failures;  // the first on each link where nothing worked
  Findings damage;
};

struct RailChoice {
  std::string link_layer;                   // empty when no ports serve every host
  std::vector<std::vector<Endpoint>> used;  // by host, one for each port
};

// InfiniBand, unless the RoCE ports add up to twice as much, or to as much in faster ports.
// Empty without either.
std::string best_link_layer(const std::vector<RdmaPort>& ports);
bool is_slower_class(double rate, double top_rate);

// The hosts must outlive it, and its results.
class Rails {
 public:
  explicit Rails(const std::vector<Host>& hosts);

  // As if every port reached every other of its kind.
  [[nodiscard]] bool could_serve_all() const;
  [[nodiscard]] RailChoice choose() const;
  [[nodiscard]] RailChoice choose(const RailTrials& trials) const;

  // Each port of the untested choice, with its likeliest partner on the next host.
  [[nodiscard]] PluginRound likely_round(double seconds) const;
  // Every port and address with every one of the next host.
  [[nodiscard]] PluginRound thorough_round(double seconds) const;
  [[nodiscard]] RailTrials read(Rounds rounds) const;
  [[nodiscard]] bool ever_worked(const RailTrials& trials, std::size_t host, const RdmaPort& port) const;

 private:
  // For each host's endpoints, whether they are still in the running.
  using Alive = std::vector<std::vector<bool>>;
  using Links = std::vector<EndpointPairs>;

  [[nodiscard]] std::size_t next(std::size_t host) const { return (host + 1) % hosts_.size(); }
  [[nodiscard]] Alive survivors(const Links* working) const;
  [[nodiscard]] Alive survivors_of(const std::string& link_layer, const Links* working) const;
  bool settle(Alive& alive, const Links* working) const;
  [[nodiscard]] RailChoice choice_of(const Alive& alive) const;
  [[nodiscard]] PluginRound round_of(const Links& links, double seconds) const;
  // Returns its first failure, if any.
  std::string read_link(std::size_t host, const EndpointPairs& pairs, const VerbsResult& sent,
                        const VerbsResult& received, RailTrials& trials) const;

  const std::vector<Host>& hosts_;
  std::vector<std::vector<Endpoint>> endpoints_;
};

}  // namespace gpulaunch::network
