#include "plugins/network/gids.hpp"

#include "launcher/sdk/values.hpp"
#include "plugins/libs/nccl.hpp"
#include "plugins/network/ports.hpp"

namespace gpulaunch::network {
namespace {

constexpr int first_that_searches = libraries::nccl_release(2, 21, 5);
constexpr int first_that_skips_hidden_slots = libraries::nccl_release(2, 26, 2);

using Chosen = std::vector<ChosenPort>;

bool search_finds(const Inventory& inventory, const Chosen& ports, const GidSearch& search) {
  return std::ranges::all_of(ports, [&](const ChosenPort& port) {
    const auto* known = find_by(inventory.rdma_ports, &RdmaPort::name, port.name);
    return known != nullptr && known->gids && nccl_gid_index(*known->gids, search) == port.gid->index;
  });
}

// The user's search, with a family and then the widest range added as needed.
std::optional<GidSearch> search_for(const Inventory& inventory, const Chosen& ports, const GivenVariables& given) {
  auto search = given_gid_search(given);
  if (search_finds(inventory, ports, search)) return search;
  const auto address = IpAddress::parse(ports.front().gid->address).value_or(IpAddress());
  if (!given.contains("NCCL_IB_ADDR_FAMILY")) search.v6 = address.is_v6();
  if (search_finds(inventory, ports, search)) return search;
  for (int prefix = 1; prefix <= address.bits() && !given.contains("NCCL_IB_ADDR_RANGE"); ++prefix) {
    search.range = Subnet{address.masked(prefix), prefix};
    if (search_finds(inventory, ports, search)) return search;
  }
  return std::nullopt;
}

int commonest_index(const Chosen& ports) {
  const auto indices = collect(ports, [](const ChosenPort& port) { return port.gid->index; });
  return std::ranges::max(indices, {}, [&](int index) { return std::ranges::count(indices, index); });
}

}  // namespace

void steer_gids(const Inventory& inventory, const Fabric& fabric, HostPorts& ports, ChangesReply& reply) {
  auto& used = ports.used;
  if (used.empty() || given_gid_index(fabric.given) ||
      !std::ranges::all_of(used, [](const auto& port) { return port.gid.has_value(); }))
    return;
  const auto set = [&](const char* name, const std::string& value, const std::string& why) {
    reply.changes.push_back({ChangeAction::by_default, name, value, why});
  };
  const int release = fabric.nccl_release;
  const auto nccl = release > 0 ? "NCCL " + libraries::nccl_release_text(release) : "an NCCL of unknown release";
  const int index = commonest_index(used);
  const auto has_other_index = [&](const ChosenPort& port) { return port.gid->index != index; };
  const bool shared = std::ranges::none_of(used, has_other_index);
  const auto addresses =
      abbreviate(collect(used,
                         [](const ChosenPort& port) {
                           return text("{} is GID {} of {}", port.gid->address, port.gid->index, port.name);
                         }),
                 4);
  if (shared && !search_finds(inventory, used, {})) set("UCX_IB_GID_INDEX", std::to_string(index), addresses);

  const auto search = search_for(inventory, used, fabric.given);
  const bool trusts_search = release >= first_that_skips_hidden_slots;
  const bool can_search = release >= first_that_searches || release == 0;
  if (search && (shared ? trusts_search && !fabric.platform.pin_gid : can_search)) {
    if (search->v6) set("NCCL_IB_ADDR_FAMILY", "AF_INET6", addresses);
    if (search->range)
      set("NCCL_IB_ADDR_RANGE", search->range->to_string(), addresses + ", and NCCL would pick another");
    if (trusts_search) return;
    reply.findings.push_back(
        {"network.gid_index_differs", Severity::warning,
         text("the ports need different GID indices ({}), so {} must search for them, which can fail in a container",
              addresses, nccl),
         "use NCCL 2.26.2 or later"});
    return;
  }
  set("NCCL_IB_GID_INDEX", std::to_string(index),
      trusts_search ? addresses : text("{}, and {} cannot be relied on to find it", addresses, nccl));
  if (shared) return;
  for (const auto& port : used) {
    if (has_other_index(port)) ports.left_out[port.name] = text("its GID index is not {}", index);
  }
  std::erase_if(used, has_other_index);
  reply.findings.push_back({"network.gid_index_differs", Severity::warning,
                            text("the ports need different GID indices ({}), and {} can be given only one, so only the "
                                 "ports with index {} are used",
                                 addresses, nccl, index),
                            trusts_search ? "give each of those interfaces one address" : "use NCCL 2.26.2 or later"});
}

}  // namespace gpulaunch::network
