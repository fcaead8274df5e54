// The stand-in NCCL's choice of network, after NCCL 2.30's src/plugin/net.cc, src/misc/socket.cc and src/graph/topo.cc.
#pragma once

#include <dlfcn.h>
#include <net/if.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <utility>
#include <vector>

#include "tests/standins/script.hpp"

// A list of prefixes; of whole names after =, and of those to leave out after ^.
inline bool list_selects(std::string list, const std::string& name) {
  const auto take = [&](char mark) { return list.starts_with(mark) && (list.erase(0, 1), true); };
  const bool excludes = take('^');
  const bool exact = take('=');
  bool found = list.empty();
  std::istringstream entries(list);
  for (std::string entry; std::getline(entries, entry, ',');) {
    entry = entry.substr(0, entry.find(':'));
    found = found || (exact ? name == entry : name.starts_with(entry));
  }
  return found != excludes;
}

inline std::vector<std::string> socket_interfaces() {
  const auto given = setting("NCCL_SOCKET_IFNAME");
  std::vector<std::string> names;
  for (const auto& list : given.empty() ? std::vector<std::string>{"^docker,lo", "lo"} : std::vector{given}) {
    auto* all = ::if_nameindex();
    for (const auto* entry = all; entry->if_name != nullptr; ++entry) {
      if (list_selects(list, entry->if_name)) names.emplace_back(entry->if_name);
    }
    ::if_freenameindex(all);
    if (!names.empty()) break;
  }
  return names;
}

struct Network {
  std::string name;  // empty when none starts
  std::string devices;
  // Two hosts reach each other when they have the same, and no 0.
  std::vector<int> fabrics;
  int gigabits = 0;
};

// Only the fastest ports carry data. A port is on the fabric of its `lid` file, as for the stand-in libibverbs, unless
// a `fabric` file says what only NCCL can reach.
inline Network infiniband() {
  Network network;
  std::error_code none;
  int fastest = 0;
  for (const auto& device : std::filesystem::directory_iterator("/sys/class/infiniband", none)) {
    const auto read = [&](const char* file, int otherwise) {
      int value = 0;
      return std::ifstream(device.path() / "ports/1" / file) >> value ? value : otherwise;
    };
    const std::string name = device.path().filename();
    const int rate = read("rate", 0);
    if (read("state", 0) != 4 || !list_selects(setting("NCCL_IB_HCA"), name) || rate < fastest) continue;
    if (rate > std::exchange(fastest, rate)) network = {"IB"};
    network.devices += " [0]" + name + ":1/IB";
    network.fabrics.push_back(read("fabric", read("lid", 0)));
    network.gigabits += rate;
  }
  std::ranges::sort(network.fabrics);
  network.fabrics.erase(std::ranges::unique(network.fabrics).begin(), network.fabrics.end());
  return number("NCCL_IB_DISABLE", 0) != 0 ? Network() : network;
}

// Channels are spread over every interface, so the slowest sets the pace.
inline Network sockets() {
  Network network{"Socket", "", {1}, 200};
  for (const auto& name : socket_interfaces()) {
    network.devices += " [0]" + name + ":127.0.0.1<0>";
    if (name == setting("STANDIN_SLOW_INTERFACE")) network.gigabits = 50;
  }
  return network;
}

// A plugin first, and one that does not load is passed over. With NCCL_NET, no other than that is tried.
inline Network choose_network() {
  const auto plugin = setting("NCCL_NET_PLUGIN");
  const bool has_plugin = plugin.ends_with(".so") && ::dlopen(plugin.c_str(), RTLD_NOW) != nullptr;
  for (const auto& network : {has_plugin ? Network{"Plugin", "", {1}, 400} : Network(), infiniband(), sockets()}) {
    const auto wanted = setting("NCCL_NET");
    if (!network.name.empty() && (wanted.empty() || ::strcasecmp(wanted.c_str(), network.name.c_str()) == 0))
      return network;
  }
  return {};
}
