// How NCCL picks its socket interfaces.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "launcher/inventory/inventory.hpp"

namespace gpulaunch::network {

// An optional ^ (all but), an optional = (whole names, not prefixes), then names with commas between.
bool nccl_list_selects(std::string_view list, std::string_view name);
// What NCCL would use, with this NCCL_SOCKET_IFNAME or with none. It bootstraps over the first.
Strings nccl_interfaces(const std::vector<Nic>& nics, const std::optional<std::string>& socket_ifname);
// The list that selects exactly these. Without the =, net1 would also take net10.
std::string nccl_exact_list(const Strings& names);

}  // namespace gpulaunch::network
