#include "bench/swarm/simulated_node.hpp"

#include "launcher/base/ranges.hpp"
#include "plugins/health/trials.hpp"
#include "plugins/libs/collective.hpp"
#include "plugins/libs/stack.hpp"
#include "plugins/libs/tcp_ring.hpp"
#include "plugins/network/isolated.hpp"
#include "plugins/network/ucx.hpp"
#include "plugins/network/verbs.hpp"

namespace gpulaunch::swarm {
namespace {

constexpr const char* nccl_path = "/opt/venv/lib/python3.12/site-packages/nvidia/nccl/lib/libnccl.so.2";

std::vector<RdmaPort> infiniband_ports() {
  std::vector<RdmaPort> ports;
  ports.reserve(SimulatedNode::gpus);
  for (int port = 0; port < SimulatedNode::gpus; ++port) {
    ports.push_back({.device = text("mlx5_{}", port),
                     .active = true,
                     .link_layer = "InfiniBand",
                     .rate_gbps = 400,
                     .pci_address = text("0000:{:02x}:00.0", 0x18 + 0x20 * port),
                     .netdevs = {text("ib{}", port)}});
  }
  return ports;
}

Stack software() {
  return {.framework = "torch 2.11.0+cu130",
          .cuda = "13.0",
          .needs_cuda = true,
          .has_gpu = true,
          .libcuda = "/usr/lib/x86_64-linux-gnu/libcuda.so.580.178.04",
          .driver = "580.178.04",
          .driver_cuda = "13.0",
          .nccl = nccl_path,
          .nccl_version = "2.28.9",
          .cudnn = "9.19.0",
          .is_read = true,
          .is_checked = true,
          .torch = "2.11.0+cu130",
          .torch_abi = "cxx11",
          .extensions = {{"flash_attn", "2.8.3"}, {"torchvision", "0.26.0"}, {"transformer_engine", "2.9.0"}},
          .modules = {"flash_attn_2_cuda", "torchvision", "transformer_engine_torch"}};
}

CollectiveResult collective_result(const CollectiveTask& task) {
  CollectiveResult result;
  result.choices = {.network = "IB",
                    .transports = {"P2P", "NET/IB/GDRDMA"},
                    .bootstrap_interface = "eth0",
                    .rdma_ports = collect(infiniband_ports(), &RdmaPort::name)};
  for (int gpu = 0; gpu < task.gpus; ++gpu) {
    // Real figures have all their digits, which cost time to print and to read.
    const double jitter = 1 + (task.first.rank + gpu) % 997 / 99991.0;
    result.ranks.push_back({.rank = task.first.rank + gpu,
                            .nccl_version = 22809,
                            .seconds = 0.002 * jitter,
                            .neighbour_bits_per_second = 3.8e11 * jitter,
                            .local = {.memory_bytes = task.first.local.memory_bytes,
                                      .fill_rate = 3100 * jitter,
                                      .verify_rate = 3000 * jitter,
                                      .copy_rate = 2900 * jitter}});
  }
  return result;
}

}  // namespace

std::string SimulatedNode::address_on(int network) const {
  return text("10.{}.{}.{}", network, number_ / 250, number_ % 250 + 1);
}

NodeReport SimulatedNode::report() const {
  network::NetworkFacts network;
  network.network_id = text("{:08x}-6f1c-4d0e-9a55-3b7c1e2d4f60/4026531840", number_);
  for (const int index : {0, 1}) {
    network.nics.push_back(
        {.name = text("eth{}", index),
         .addresses = {{address_on(index), 16}, {text("fe80::a288:c2ff:fe0{}:{:x}", index, number_), 64}},
         .running = true,
         .mtu = 9000,
         .speed_mbps = 100000,
         .pci_address = text("0000:29:00.{}", index),
         .default_route = index == 0});
  }
  network.nccl_interfaces = {"eth0", "eth1"};
  network.fabric.ports = infiniband_ports();
  network.fabric.nccl_would_try = network.has_ucx = true;
  network.fabric.platform.name = "infiniband";

  health::HealthFacts health{
      .models = Strings(gpus, "NVIDIA H100 80GB HBM3"), .nccl = nccl_path, .nccl_host = host(), .needs_cuda = true};
  for (int gpu = 0; gpu < gpus; ++gpu)
    health.gpus.push_back(text("GPU-{:08x}-{:04x}-41c7-8e0b-5d2a9c6f1b34", number_, gpu));
  auto inspected = software();
  inspected.is_checked = false;
  inspected.extensions.clear();
  inspected.modules.clear();
  return {
      .facts = {{"cuda_compat", dump_json(inspected)}, {"network", dump_json(network)}, {"health", dump_json(health)}},
      .plugins = {"cuda_compat", "network", "health"},
      .entrypoint = "train.py",
      .address = address_on(0),
      .server_address = "10.0.0.1",
      .audits = true};
}

// Only its size matters: the ports of a listener, eight queue pairs, a UCX address or NCCL's id.
std::string SimulatedNode::offer(const Order& order) const {
  std::size_t size = order.task.contains("gpus") && number_ == 0 ? 256 : 64;
  if (order.task.contains("verbs") || order.task.contains("ucx")) size = 1500;
  return '"' + std::string(size, 'a') + '"';
}

StepReport SimulatedNode::answer(const Order& order) const {
  StepReport report;
  const auto& task = order.task;
  auto& result = report.outcome.result;
  if (order.step == Step::audit) result["cuda_compat"] = dump_json(software());
  if (order.step != Step::measure) return report;
  if (task.contains("gpus")) {
    result = collective_result(task.get<CollectiveTask>());
  } else if (task.contains("verbs")) {
    const auto verbs = task.at("verbs").get<network::VerbsTask>();
    result = network::Isolated{network::VerbsResult{std::vector(verbs.incoming.size(), network::Arrival::whole),
                                                    Strings(verbs.outgoing.size())}};
  } else if (task.contains("ucx")) {
    const auto lanes = collect(infiniband_ports(), [](const RdmaPort& port) { return "rc_mlx5/" + port.name(); });
    result = network::Isolated{network::UcxResult{"1.19.0", lanes, true}};
  } else {
    result = collect(task.get<tcp_ring::RingTask>().addresses, [&](const std::string& own) {
      return tcp_ring::Link{
          .target = own, .source = own, .bytes = 16U << 20U, .bits_per_second = 2.1e10 + number_ / 7.0};
    });
  }
  return report;
}

std::vector<RankSummary> simulated_ranks(const message::Assigned& place, int second, int slow_rank) {
  const auto nodes = static_cast<std::uint32_t>(place.nodes);
  std::vector<RankSummary> ranks;
  for (std::uint32_t gpu = 0; gpu < SimulatedNode::gpus; ++gpu) {
    const auto rank = static_cast<std::uint32_t>(place.first_rank) + gpu;
    const std::uint32_t work = (std::cmp_equal(rank, slow_rank) ? 900'000 : 800'000) + rank % 997 * 10;
    // Tensors are split within a node, and data across nodes.
    ranks.push_back({.memory_bytes = std::uint64_t{9} << 30U,
                     .collectives = std::uint64_t{120} * (second + 1),
                     .groups = {{{100 + rank / SimulatedNode::gpus, SimulatedNode::gpus}, {1 + gpu, nodes}}},
                     .pace = {8, 1, 1'000'000, work - 2000, work, work + 2000, work},
                     .pid = static_cast<std::int32_t>(4000 + gpu),
                     .cpu_percent = 100,
                     .step_groups = 2,
                     .source = WatchSource::nccl_profiler});
  }
  return ranks;
}

}  // namespace gpulaunch::swarm
