#include "launcher/inventory/cpus.hpp"

#include <sched.h>

#include <algorithm>

namespace gpulaunch {
namespace {

// The first number in a file that holds one, or a list of CPUs.
int first_number(const fs::path& path, int otherwise) {
  const auto numbers = parse_cpu_list(read_attribute(path));
  return numbers.empty() ? otherwise : *numbers.begin();
}

int last_level_cache(const fs::path& cpu) {
  int deepest = 0;
  int cache = 0;
  for (const auto& name : list_directory(cpu / "cache")) {
    const auto index = cpu / "cache" / name;
    if (const int level = first_number(index / "level", 0);
        level > deepest && read_attribute(index / "type") != "Instruction") {
      deepest = level;
      cache = first_number(index / "shared_cpu_list", 0);
    }
  }
  return cache;
}

}  // namespace

CpuSet parse_cpu_list(std::string_view list) {
  CpuSet cpus;
  for (const auto& range : split_list(list, ',')) {
    const auto dash = range.find('-');
    const auto first = parse_integer(range.substr(0, dash));
    const auto last = dash == std::string::npos ? first : parse_integer(range.substr(dash + 1));
    for (auto cpu = first.value_or(INT32_MAX); cpu <= last.value_or(-1); ++cpu) cpus.insert(static_cast<int>(cpu));
  }
  return cpus;
}

CpuSet allowed_cpus() {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  ::sched_getaffinity(0, sizeof mask, &mask);
  CpuSet cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.insert(cpu);
  }
  return cpus;
}

double usable_cpus() {
  auto quota = split_list(read_attribute("/sys/fs/cgroup/cpu.max"), ' ');
  if (quota.size() != 2)
    quota = {read_attribute("/sys/fs/cgroup/cpu/cpu.cfs_quota_us"),
             read_attribute("/sys/fs/cgroup/cpu/cpu.cfs_period_us")};
  // Without a limit, the first is "max" or -1.
  const double share = parse_number(quota[0]).value_or(0) / parse_number(quota[1]).value_or(1);
  const auto allowed = static_cast<double>(allowed_cpus().size());
  return share > 0 ? std::min(share, allowed) : allowed;
}

CpuTopology read_cpu_topology(const fs::path& root) {
  CpuTopology topology;
  const auto system = root / "sys/devices/system";
  for (const int number : parse_cpu_list(read_attribute(system / "cpu/online"))) {
    const auto cpu = system / "cpu" / text("cpu{}", number);
    topology[number] = {.socket = first_number(cpu / "topology/physical_package_id", 0),
                        .core = first_number(cpu / "topology/thread_siblings_list", number),
                        .cache = last_level_cache(cpu)};
  }
  for (const int node : parse_cpu_list(read_attribute(system / "node/online"))) {
    for (const int number : parse_cpu_list(read_attribute(system / "node" / text("node{}", node) / "cpulist"))) {
      topology[number].numa_node = node;
    }
  }
  return topology;
}

int read_numa_node(const fs::path& root, const std::string& pci_address) {
  const int own = first_number(root / "sys/bus/pci/devices" / pci_address / "numa_node", 0);
  const auto nodes = root / "sys/devices/system/node";
  const auto distances = split_list(read_attribute(nodes / text("node{}", own) / "distance"), ' ');
  std::optional<std::pair<std::int64_t, int>> nearest;
  // They are listed in the order of the nodes that are online. A node's own is the least.
  auto distance = distances.begin();
  for (const int node : parse_cpu_list(read_attribute(nodes / "online"))) {
    if (distance == distances.end()) break;
    const std::pair candidate(node == own ? 0 : parse_integer(*distance).value_or(INT32_MAX), node);
    ++distance;
    const bool has_cpus = !read_attribute(nodes / text("node{}", node) / "cpulist").empty();
    if (has_cpus && (!nearest || candidate < *nearest)) nearest = candidate;
  }
  return nearest ? nearest->second : own;
}

}  // namespace gpulaunch
