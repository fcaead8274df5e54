#include "plugins/network/nccl_rules.hpp"

namespace gpulaunch::network {

bool nccl_list_selects(std::string_view list, std::string_view name) {
  const auto take_mark = [&](char mark) {
    const bool marked = list.starts_with(mark);
    if (marked) list.remove_prefix(1);
    return marked;
  };
  const bool excludes = take_mark('^');
  const bool exact = take_mark('=');
  auto entries = split(list, ',');
  std::erase(entries, "");
  const bool listed = entries.empty() || std::ranges::any_of(entries, [&](std::string_view entry) {
                        entry = entry.substr(0, entry.find(':'));
                        return exact ? name == entry : name.starts_with(entry);
                      });
  return listed != excludes;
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

}  // namespace gpulaunch::network
