#include <doctest/doctest.h>

#include <random>

#include "kernels/fatbin.hpp"
#include "kernels/pattern.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/inventory/pci.hpp"
#include "launcher/node/numa.hpp"
#include "plugins/cuda_compat/version.hpp"
#include "plugins/health/transport.hpp"
#include "plugins/libs/elf.hpp"
#include "plugins/libs/fatbin.hpp"
#include "plugins/libs/loader.hpp"

using namespace gpulaunch;

TEST_CASE("the expected sum is the sum of the contributions, at any size") {
  for (const std::uint32_t ranks : {1U, 2U, 3U, 100000U}) {
    std::uint32_t total = 0;
    for (std::uint32_t rank = 0; rank < ranks; ++rank) total += kernels::Pattern{rank, ranks, 2}.contribution(12345);
    CHECK(total == kernels::Pattern{0, ranks, 2}.sum(12345));
    CHECK(total != kernels::Pattern{0, ranks, 3}.sum(12345));
  }
}

TEST_CASE("the transport comes from NCCL's connections, not from what it lists") {
  NcclChoices choices;
  read_nccl_log(
      "h:1:2 [0] NCCL INFO NET/Socket : Using [0]eth0:10.0.0.1<0> [1]net1:fd00::1<0>\n"
      "h:1:2 [0] NCCL INFO Using network AWS Libfabric\n"
      "h:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM/read\n"
      "h:1:2 [0] NCCL INFO Channel 01/0 : 0[0] -> 8[0] [send] via NET/IB/0(1)/GDRDMA\n"
      "h:1:2 [0] NCCL INFO Ring 00 : 0[0] -> 1[1] via direct shared memory\n",
      choices);
  CHECK(choices.network == "AWS Libfabric");
  CHECK(choices.transports == Strings{"P2P", "NET/IB/GDRDMA", "SHM"});
  CHECK(choices.socket_interfaces == Strings{"eth0", "net1"});
}

TEST_CASE("the loader's search finds the C library, and no cut or damaged copy of it trips the reader") {
  const auto copies = libraries::find_library("libc.so.6", {});
  REQUIRE(!copies.empty());
  CHECK(copies.front().by == libraries::FoundBy::cache);
  auto image = read_file(copies.front().path).value();
  const auto whole = libraries::ElfFile::from_bytes(image);
  CHECK(whole.soname() == "libc.so.6");
  CHECK((whole.defines("malloc") && !whole.defines("mallow") && whole.offers_version("GLIBC_2.17") &&
         !whole.offers_version("GLIBC_9")));
  const auto defined = whole.defined_symbols();
  CHECK(std::ranges::all_of(defined, [&](auto symbol) { return whole.defines(symbol); }));
  for (std::size_t size = 0; size < image.size() / 2; size += 1 + size / 8)
    CHECK_FALSE(libraries::ElfFile::from_bytes(std::string_view(image).substr(0, size)));

  // The headers and the dynamic tables come first. Under the sanitizers, any read out of bounds ends the test.
  std::mt19937 random(1);
  int refused = 0;
  for (int trial = 0; trial < 300; ++trial) {
    auto damaged = image;
    for (int hit = 0; hit < 20; ++hit)
      damaged[random() % (trial % 2 == 0 ? 1000 : 160000)] = static_cast<char>(random());
    const auto file = libraries::ElfFile::from_bytes(damaged);
    refused += file ? 0 : 1;
    CHECK(file.defined_symbols().size() + file.required_symbols().size() + file.needed_versions().size() +
              file.section(".rodata").size() <=
          2 * image.size());
    CHECK_FALSE(file.defines("mallow"));
  }
  CHECK(refused > 0);
}

TEST_CASE("our own kernels' headers give the architectures that nvcc built") {
  const auto containers = libraries::read_containers(embedded::fatbin());
  REQUIRE(containers.size() == 1);
  CHECK(has(collect(libraries::usual_code(containers), &libraries::GpuCode::name), "sm_90"));
  CHECK(libraries::judge_code(containers, 89, 12000) == libraries::SpareReady::runs);
  CHECK(libraries::judge_code(containers, 200, 14000) == libraries::SpareReady::runs);
  CHECK(libraries::judge_code(containers, 200, 11000) == libraries::SpareReady::ptx_too_new);
  CHECK(libraries::judge_code(containers, 30, 14000) == libraries::SpareReady::no_code);
}

TEST_CASE("versions are in Python's order") {
  using cuda_compat::Version;
  const Strings rising{"2.7.4",         "2.7.4.post1", "2.9",           "2.10.0.dev0",
                       "2.10.0a0+git1", "2.10rc2",     "v2.10.0+cu128", "2.10.1"};
  for (std::size_t i = 1; i < rising.size(); ++i)
    CHECK(Version::parse(rising[i - 1]).value() < Version::parse(rising[i]).value());
  CHECK_FALSE(Version::parse("latest"));
  CHECK(is_in_range(*Version::parse("2.8.1"), "==2.8.*") == true);
  CHECK(is_in_range(*Version::parse("2.10"), ">= 2.6, <2.10") == false);
  CHECK_FALSE(is_in_range(Version(), "=>2").has_value());
}

TEST_CASE("a GPU without a kernel driver is told from one that has another") {
  const TemporaryPath directory({}, "sysfs-");
  const auto root = directory.make();
  for (const std::string address : {"0000:01:00.0", "0000:02:00.0"}) {
    const auto device = root / "sys/bus/pci/devices" / address;
    fs::create_directories(device / (address == "0000:01:00.0" ? "driver" : "power"));
    replace_file(device / "vendor", "0x10de\n");
    replace_file(device / "class", "0x030200\n");
  }
  Inventory inventory;
  read_pci_bus(Tree(root), inventory);
  directory.remove();
  CHECK(inventory.nvidia.without_driver == Strings{"0000:02:00.0"});
}

TEST_CASE("a GPU whose NUMA node has no CPUs belongs to the nearest that has") {
  const TemporaryPath directory({}, "sysfs-");
  const auto root = directory.make();
  for (const auto& [path, content] :
       std::map<std::string, std::string>{{"bus/pci/devices/far/numa_node", "10"},
                                          {"bus/pci/devices/near/numa_node", "0"},
                                          {"devices/system/node/online", "0-2,10"},
                                          {"devices/system/node/node0/cpulist", "0-71"},
                                          {"devices/system/node/node0/distance", "10 40 80 120"},
                                          {"devices/system/node/node1/cpulist", "72-143"},
                                          {"devices/system/node/node10/cpulist", ""},
                                          {"devices/system/node/node10/distance", "120 80 11 10"}}) {
    fs::create_directories((root / "sys" / path).parent_path());
    replace_file(root / "sys" / path, content + '\n');
  }
  CHECK(read_numa_node(root, "far") == 1);
  CHECK(read_numa_node(root, "near") == 0);
  directory.remove();
}

TEST_CASE("NUMA binding") {
  // One socket of two nodes. Each has three cores, with hyperthreads at +6, and caches of one and of two cores.
  CpuTopology topology;
  CpuSet all;
  for (int cpu = 0; cpu < 12; ++cpu) {
    const int core = cpu % 6;
    topology[cpu] = {.numa_node = core / 3, .core = core, .cache = core % 3 == 2 ? core - 1 : core};
    all.insert(cpu);
  }
  using Lists = std::vector<std::vector<int>>;
  const std::vector gpu_nodes{1, 0, 1};
  CHECK(bind_workers(NumaBinding::node, 2, gpu_nodes, topology, all) ==
        Lists{{3, 4, 5, 9, 10, 11}, {0, 1, 2, 6, 7, 8}});
  CHECK(bind_workers(NumaBinding::socket, 1, gpu_nodes, topology, {0, 5}) == Lists{{0, 5}});
  CHECK(bind_workers(NumaBinding::exclusive, 3, gpu_nodes, topology, all) ==
        Lists{{3, 4, 9, 10}, {0, 1, 2, 6, 7, 8}, {5, 11}});
  CHECK(bind_workers(NumaBinding::core_complex, 3, gpu_nodes, topology, all) ==
        Lists{{4, 5, 10, 11}, {1, 2, 7, 8}, {3, 9}});
  CHECK_THROWS_AS(bind_workers(NumaBinding::exclusive, 1, gpu_nodes, topology, {3, 9}), UsageError);
}

TEST_CASE("NCCL's log names its ports, its bootstrap interface and libfabric's provider") {
  NcclChoices choices;
  read_nccl_log(
      "h:1:1 [0] NCCL INFO Bootstrap : Using [0]eth0:10.0.0.1<0>\n"
      "h:1:1 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/RoCE [RO]; OOB eth0:10.0.0.1<0>\n"
      "h:1:1 [0] NCCL INFO NET/OFI Selected Provider is tcp;ofi_rxm (found 1 nics)\n",
      choices);
  CHECK(choices.bootstrap_interface == "eth0");
  CHECK(choices.rdma_ports == Strings{"mlx5_0:1", "mlx5_1:1"});
  CHECK(choices.provider == "tcp");

  DecideRequest request;
  request.checks.push_back({.plugin = "network", .details = {{"rdma", true}, {"provider", "efa"}}});
  choices.network = "Libfabric";
  CHECK(collect(health::confirm_transport(request, {{"h", choices}}), &Finding::id) ==
        Strings{"health.wrong_transport"});
  choices.provider = "efa";
  CHECK(health::confirm_transport(request, {{"h", choices}}).empty());
}
