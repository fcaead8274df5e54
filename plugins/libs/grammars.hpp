// How NCCL, UCX and libfabric read their variables, and what NCCL picks when it is told nothing.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "launcher/sdk/values.hpp"

namespace gpulaunch {

// An optional ^ (all but), an optional = (whole names, not prefixes), then NAME or NAME:PORT with commas between.
bool nccl_list_selects(std::string_view list, std::string_view name, int port = -1);

struct Named {
  std::string name;
  int port = -1;
};
// The entries that are one of these names, each with another that it takes only for being a prefix of it.
std::vector<std::pair<std::string, std::string>> nccl_list_overreach(std::string_view list,
                                                                     const std::vector<Named>& names);
// What NCCL would use, with this NCCL_SOCKET_IFNAME or with none. It bootstraps over the first.
Strings nccl_interfaces(const std::vector<Nic>& nics, const std::optional<std::string>& socket_ifname);
// The list that selects exactly these. Without the =, net1 would also take net10.
std::string nccl_exact_list(const Strings& names);

// NCCL_IB_ADDR_FAMILY, NCCL_IB_ADDR_RANGE and NCCL_IB_ROCE_VERSION_NUM.
struct GidSearch {
  bool v6 = false;
  std::optional<Subnet> range;
  int roce_version = 2;
};
// The index that NCCL finds for itself, from 2.21.5.
int nccl_gid_index(const std::vector<Gid>& table, const GidSearch& search);

// UCX_NET_DEVICES: `all`, or exact names. From UCX 1.21, also a leading ^, and a device without its port.
bool ucx_list_selects(std::string_view list, std::string_view device);
// UCX_TLS
bool ucx_transports_allow_rdma(std::string_view list);
// FI_PROVIDER
bool libfabric_selects(std::string_view list, std::string_view provider);

}  // namespace gpulaunch
