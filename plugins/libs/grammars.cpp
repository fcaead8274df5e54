#include "plugins/libs/grammars.hpp"

#include "launcher/sdk/machine.hpp"
#include "launcher/sdk/values.hpp"

namespace gpulaunch {
namespace {

bool take_mark(std::string_view& list, char mark) {
  const bool marked = list.starts_with(mark);
  if (marked) list.remove_prefix(1);
  return marked;
}

std::vector<Named> nccl_entries(std::string_view list) {
  std::vector<Named> entries;
  for (const auto& entry : split(list, ',')) {
    const auto fields = split(entry, ':');
    if (fields.empty() || fields[0].empty()) continue;
    const bool has_port = fields.size() > 1 && !fields[1].empty();
    entries.push_back({fields[0], has_port ? static_cast<int>(std::strtol(fields[1].c_str(), nullptr, 10)) : -1});
  }
  return entries;
}

bool entry_takes(const Named& entry, bool exact, std::string_view name, int port) {
  return (exact ? name == entry.name : name.starts_with(entry.name)) &&
         (port == -1 || entry.port == -1 || port == entry.port);
}

}  // namespace

bool nccl_list_selects(std::string_view list, std::string_view name, int port) {
  const bool excludes = take_mark(list, '^');
  const bool exact = take_mark(list, '=');
  const auto entries = nccl_entries(list);
  const bool listed = entries.empty() || std::ranges::any_of(entries, [&](const Named& entry) {
                        return entry_takes(entry, exact, name, port);
                      });
  return listed != excludes;
}

std::vector<std::pair<std::string, std::string>> nccl_list_overreach(std::string_view list,
                                                                     const std::vector<Named>& names) {
  std::vector<std::pair<std::string, std::string>> found;
  take_mark(list, '^');
  if (take_mark(list, '=')) return found;
  const auto entries = nccl_entries(list);
  for (const auto& entry : entries) {
    if (find_by(names, &Named::name, entry.name) == nullptr) continue;
    for (const auto& [name, port] : names) {
      if (entry_takes(entry, false, name, port) && find_by(entries, &Named::name, name) == nullptr)
        add_once(found, {entry.name, name});
    }
  }
  return found;
}

Strings nccl_interfaces(const std::vector<Nic>& nics, const std::optional<std::string>& socket_ifname) {
  const auto select = [&](std::string_view list) {
    Strings names;
    // The kernel lists every IPv4 address before any IPv6 one, and NCCL keeps to the family of its first match.
    for (const bool v6 : {false, true}) {
      for (const auto& nic : nics) {
        const bool has_family =
            std::ranges::any_of(nic.addresses, [&](const auto& a) { return contains(a.address, ":") == v6; });
        if (nic.running && has_family && nccl_list_selects(list, nic.name)) names.push_back(nic.name);
      }
      if (!names.empty()) break;
    }
    return names;
  };
  if (socket_ifname && socket_ifname->size() > 1) return select(*socket_ifname);
  for (const auto* list : {"ib", "^docker,lo,virbr", "docker", "lo", "virbr"}) {
    if (auto names = select(list); !names.empty()) return names;
  }
  return {};
}

std::string nccl_exact_list(const Strings& names) { return "=" + join(names, ","); }

int nccl_gid_index(const std::vector<Gid>& table, const GidSearch& search) {
  std::optional<int> of_another_version;
  for (const auto& gid : table) {
    const auto address = IpAddress::parse(gid.address).value_or(IpAddress());
    if (address.is_v6() != search.v6 || (search.v6 && address.is_link_local())) continue;
    if (search.range && !search.range->holds(address)) continue;
    if (gid.roce_version == search.roce_version) return gid.index;
    // Slot 0 is an IPv6 address, so only an IPv4 one displaces it on the strength of its family alone.
    if (!search.v6 && !of_another_version) of_another_version = gid.index;
  }
  return of_another_version.value_or(0);
}

bool ucx_list_selects(std::string_view list, std::string_view device) {
  if (list.empty() || list == "all") return true;
  const bool excludes = take_mark(list, '^');
  const auto entries = split(list, ',');
  return (has(entries, device) || has(entries, device.substr(0, device.find(':')))) != excludes;
}

bool ucx_transports_allow_rdma(std::string_view list) {
  const bool excludes = take_mark(list, '^');
  const auto entries = split(list, ',');
  if (excludes) return !has(entries, "ib");
  return entries.empty() || std::ranges::any_of(entries, [](const std::string& entry) {
           return matches_any({"all", "ib", "rc", "rc[_:]*", "ud", "ud[_:]*", "dc", "dc[_:]*"},
                              replace_all(entry, "\\", ""));
         });
}

bool libfabric_selects(std::string_view list, std::string_view provider) {
  const bool excludes = take_mark(list, '^');
  return list.empty() || has(split(replace_all(lower(list), ";", ","), ','), provider) != excludes;
}

}  // namespace gpulaunch
