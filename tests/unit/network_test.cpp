#include <doctest/doctest.h>

#include "launcher/base/ranges.hpp"
#include "plugins/libs/grammars.hpp"
#include "plugins/network/choice.hpp"
#include "plugins/network/rails.hpp"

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
    facts.nccl_interfaces = nccl_interfaces(facts.nics, std::nullopt);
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

TEST_CASE("NCCL's search for a GID") {
  const std::vector<Gid> table{{0, "fe80::1", 1},  {1, "fe80::1", 2},  {2, "10.0.0.1", 1},
                               {3, "10.0.0.1", 2}, {5, "10.9.0.1", 1}, {7, "fd02::1", 2}};
  CHECK(nccl_gid_index(table, {}) == 3);
  CHECK(nccl_gid_index(table, {.roce_version = 1}) == 2);
  CHECK(nccl_gid_index(table, {.v6 = true}) == 7);
  CHECK(nccl_gid_index(table, {.range = Subnet::parse("10.9.0.0/16")}) == 5);
  CHECK(nccl_gid_index(table, {.range = Subnet::parse("10.8.0.0/16")}) == 0);
}

TEST_CASE("UCX's and libfabric's grammars") {
  CHECK(ucx_list_selects("all", "mlx5_0:1"));
  CHECK_FALSE(ucx_list_selects("mlx5_1:1", "mlx5_10:1"));
  CHECK_FALSE(ucx_list_selects("^mlx5_0", "mlx5_0:1"));
  CHECK(ucx_transports_allow_rdma("rc_x,sm"));
  CHECK(ucx_transports_allow_rdma("^cma"));
  CHECK_FALSE(ucx_transports_allow_rdma("tcp,cuda_copy"));
  CHECK(libfabric_selects("^tcp", "efa"));
  CHECK_FALSE(libfabric_selects("tcp,shm", "efa"));
}

TEST_CASE("a thousand hosts with rails in any order lose exactly the rail that has a dead port") {
  constexpr int rails = 4;
  std::vector<network::Host> hosts(1000);
  const auto rail_of = [](std::size_t host, int place) { return static_cast<int>(host + place) % rails; };
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    for (int place = 0; place < rails; ++place) {
      hosts[host].facts.fabric.ports.push_back(
          {.device = text("rail{}", rail_of(host, place)), .link_layer = "InfiniBand", .rate_gbps = 400});
    }
  }
  network::RailTrials trials;
  for (std::size_t host = 0; host < hosts.size(); ++host) {
    auto& working = trials.working.emplace_back();
    for (int place = 0; place < rails; ++place) {
      if (host != 617 || rail_of(host, place) != 2) working.emplace_back(place, (place + rails - 1) % rails);
    }
  }
  const auto choice = network::Rails(hosts).choose(trials);
  REQUIRE(choice.used.size() == hosts.size());
  for (const auto& used : choice.used)
    REQUIRE(collect(used, &network::Endpoint::label) == Strings{"rail0:1", "rail1:1", "rail3:1"});
}

TEST_CASE("hosts that list two networks in opposite orders end up on the same one") {
  std::vector<network::Host> hosts(2);
  hosts[0].facts.fabric.ports = {{.link_layer = "Ethernet", .gids = {{{3, "10.1.0.1"}, {5, "10.2.0.1"}}}}};
  hosts[1].facts.fabric.ports = {{.link_layer = "Ethernet", .gids = {{{3, "10.2.0.2"}, {5, "10.1.0.2"}}}}};
  const network::EndpointPairs crossed{{0, 1}, {1, 0}};
  const auto used = network::Rails(hosts).choose({.working = {crossed, crossed}}).used;
  CHECK(collect(used, [](const auto& own) { return own.front().gid->address; }) == Strings{"10.1.0.1", "10.1.0.2"});
}
