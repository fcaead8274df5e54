#include "launcher/node/numa.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"

namespace gpulaunch {
namespace {

using CpuList = std::vector<int>;

// A GPU's place among the visible GPUs of its NUMA node.
struct Turn {
  std::size_t index = 0;
  std::size_t of = 1;
};

std::vector<CpuList> group_cpus(const CpuList& cpus, const CpuTopology& topology, int Cpu::* key) {
  std::map<int, CpuList> groups;
  for (const int cpu : cpus) groups[topology.at(cpu).*key].push_back(cpu);
  return collect(groups, [](const auto& group) { return group.second; });
}

CpuList exclusive_share(const std::vector<CpuList>& cores, Turn turn) {
  const auto each = cores.size() / turn.of;
  const auto spare = cores.size() % turn.of;
  if (each == 0) return {};
  const auto first = turn.index * each + std::min(turn.index, spare);
  CpuList cpus;
  for (auto core = first; core < first + each + (turn.index < spare ? 1 : 0); ++core) append(cpus, cores[core]);
  return cpus;
}

CpuList cache_share(std::vector<CpuList> caches, Turn turn) {
  std::ranges::stable_sort(caches, std::greater<>(), [](const CpuList& cpus) { return cpus.size(); });
  return caches.empty() ? CpuList() : caches[turn.index % caches.size()];
}

CpuList bind_one(NumaBinding mode, int node, Turn turn, const CpuTopology& topology, const CpuSet& allowed) {
  const auto* first = find_by(topology, [](const auto& cpu) { return cpu.second.numa_node; }, node);
  CpuList cpus;
  for (const auto& [number, cpu] : topology) {
    const bool near =
        mode == NumaBinding::socket ? first != nullptr && cpu.socket == first->second.socket : cpu.numa_node == node;
    if (near && allowed.contains(number)) cpus.push_back(number);
  }
  if (mode == NumaBinding::exclusive) return exclusive_share(group_cpus(cpus, topology, &Cpu::core), turn);
  if (mode == NumaBinding::core_complex) return cache_share(group_cpus(cpus, topology, &Cpu::cache), turn);
  return cpus;
}

}  // namespace

std::vector<std::vector<int>> bind_workers(NumaBinding mode, int workers, const std::vector<int>& gpu_nodes,
                                           const CpuTopology& topology, const CpuSet& allowed) {
  if (workers > std::ssize(gpu_nodes)) {
    throw UsageError(text("--numa-binding puts each worker near its GPU, and there are {} for {}",
                          counted(std::ssize(gpu_nodes), "GPU"), counted(workers, "worker")));
  }
  std::vector<CpuList> bindings;
  for (int worker = 0; worker < workers; ++worker) {
    const int node = gpu_nodes[worker];
    const Turn turn{static_cast<std::size_t>(std::count(gpu_nodes.begin(), gpu_nodes.begin() + worker, node)),
                    static_cast<std::size_t>(std::ranges::count(gpu_nodes, node))};
    auto& cpus = bindings.emplace_back(bind_one(mode, node, turn, topology, allowed));
    if (cpus.empty()) {
      throw UsageError(text("--numa-binding {}: this process may use too few CPUs of NUMA node {} to give GPU {} any",
                            name_of(mode), node, worker));
    }
    std::ranges::sort(cpus);
  }
  return bindings;
}

}  // namespace gpulaunch
