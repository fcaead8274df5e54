#include <doctest/doctest.h>

#include "launcher/base/ranges.hpp"
#include "plugins/network/choice.hpp"
#include "plugins/network/nccl_rules.hpp"
#include "plugins/network/rdma.hpp"

using namespace gpulaunch;

namespace {

struct Wire {
  std::string name;
  double measured_gbps;
  int advertised_gbps = 0;
};

// The interfaces that two hosts with these networks end up with.
Strings chosen_among(const std::vector<Wire>& wires) {
  std::vector<network::Host> hosts(2);
  for (int host = 0; host < 2; ++host) {
    auto& facts = hosts[host].facts;
    for (const auto& wire : wires) {
      facts.nics.push_back({.name = wire.name,
                            .addresses = {{text("10.{}.0.{}", facts.nics.size(), host + 1), 24}},
                            .running = true,
                            .speed_mbps = wire.advertised_gbps * 1000});
    }
    facts.nccl_interfaces = network::nccl_interfaces(facts.nics, std::nullopt);
  }
  const auto trials = collect(network::find_candidates(hosts), [&](const network::Candidate& candidate) {
    const double rate = find_by(wires, &Wire::name, candidate.label())->measured_gbps * 1e9;
    return network::Trial{candidate, collect(candidate.attachments, [&](const auto& attachment) {
                            return tcp_ring::Link{
                                .source = attachment.address.address, .bytes = 1, .bits_per_second = rate};
                          })};
  });
  return collect(network::choose(hosts, trials).networks, [](const auto* trial) { return trial->candidate.label(); });
}

}  // namespace

TEST_CASE("NCCL's list grammar") {
  using network::nccl_list_selects;
  CHECK(nccl_list_selects("net1", "net10"));
  CHECK_FALSE(nccl_list_selects("=net1", "net10"));
  CHECK(nccl_list_selects("=eth0,net1", "net1"));
  CHECK_FALSE(nccl_list_selects("^docker,lo", "docker0"));
  CHECK(nccl_list_selects("^docker0", "lo"));
  CHECK(nccl_list_selects("^=eth", "eth0"));
  CHECK_FALSE(nccl_list_selects("=a,=b", "b"));
  CHECK_FALSE(nccl_list_selects("a, b", "b"));
}

TEST_CASE("NCCL's own choice stands unless another network is twice as fast") {
  CHECK(chosen_among({{"eth0", 1.9}, {"ib0", 1.0}}) == Strings{"ib0"});
  CHECK(chosen_among({{"eth0", 2.1}, {"ib0", 1.0}}) == Strings{"eth0"});
  CHECK(chosen_among({{"eth0", 1.0}, {"eth1", 1.5}, {"eth2", 0.1}}) == Strings{"eth0", "eth1"});
}

TEST_CASE("beyond what one stream can measure, advertised speeds decide and noise does not") {
  CHECK(chosen_among({{"eth0", 20, 25}, {"eth1", 18, 100}}) == Strings{"eth1"});
  CHECK(chosen_among({{"eth0", 7, 100}, {"eth1", 30, 100}}) == Strings{"eth0", "eth1"});
  CHECK(chosen_among({{"eth0", 9, 10}, {"eth1", 0.1, 100}}) == Strings{"eth0"});
}

TEST_CASE("RDMA needs one link layer on every host") {
  const RdmaPort infiniband{.device = "a", .active = true, .link_layer = "InfiniBand", .rate_gbps = 400};
  const RdmaPort efa{.device = "e", .active = true, .link_layer = "Unspecified", .rate_gbps = 100};
  auto closed = infiniband;
  closed.unusable = "denied";
  const auto choice = [](const RdmaPort& first, const RdmaPort& second) {
    const auto made =
        network::choose_link_layer({{.facts = {.rdma_ports = {first}}}, {.facts = {.rdma_ports = {second}}}});
    auto words = collect(made.findings, &Finding::id);
    words.push_back(made.link_layer);
    return words;
  };
  CHECK(choice(infiniband, infiniband) == Strings{"InfiniBand"});
  CHECK(choice(efa, efa) == Strings{""});
  CHECK(choice(infiniband, closed) == Strings{"network.rdma_not_everywhere", "network.rdma_unusable", ""});
}
