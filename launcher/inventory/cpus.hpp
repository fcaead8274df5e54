#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "launcher/base/files.hpp"

namespace gpulaunch {

using CpuSet = std::set<int>;

struct Cpu {
  int numa_node = 0;
  int socket = 0;
  int core = 0;   // the lowest CPU among its hyperthreads
  int cache = 0;  // the lowest CPU that shares its last-level cache
};

using CpuTopology = std::map<int, Cpu>;

// Reads "0-3,8".
CpuSet parse_cpu_list(std::string_view list);
// The CPUs that this process may run on.
CpuSet allowed_cpus();
// How many of them it may keep busy, under its container's quota.
double usable_cpus();
CpuTopology read_cpu_topology(const fs::path& root);
// The nearest that has CPUs: on Grace, a GPU's memory is a node of its own. 0 where the kernel does not know.
int read_numa_node(const fs::path& root, const std::string& pci_address);

}  // namespace gpulaunch
