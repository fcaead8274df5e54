#include "launcher/placement/switches.hpp"

#include "launcher/base/address.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/placement/host_list.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t most_switch_levels = 16;
constexpr std::size_t longest_switch_path = 1024;

bool names_same_host(const std::string& listed, const std::string& own) {
  return has(Strings{lower(own), short_host_name(own)}, lower(listed)) || short_host_name(listed) == lower(own);
}

}  // namespace

Strings parse_switches(std::string_view path, const std::string& place) {
  auto names = split_list(lower(replace_all(path, ".", "/")), '/');
  if (names.empty() || names.size() > most_switch_levels || path.size() > longest_switch_path) {
    throw UsageError(text("{}: a path such as spine1/leaf4 has 1 to {} names, in up to {} bytes", place,
                          most_switch_levels, longest_switch_path));
  }
  return names;
}

std::optional<Strings> find_switches(std::string_view content, const std::string& path, const Strings& own_names) {
  const auto lines = lines_of_list(content, path);
  std::optional<Strings> found;
  for (const auto& [place, line] : lines) {
    const auto words = split_list(line, ' ');
    if (words.size() == 1 && lines.size() == 1) return parse_switches(words.front(), place);
    if (words.size() != 2)
      throw UsageError(place + ": a line has hosts and their path, as in: gpu[01-08] spine1/leaf4");
    const auto switches = parse_switches(words.back(), place);
    const auto hosts = expand_host_list(words.front(), place);
    if (std::ranges::find_first_of(hosts, own_names, names_same_host) == hosts.end()) continue;
    if (found && found != switches)
      throw UsageError(text("{}: an earlier line has {} under {}", place, own_names.front(), join(*found, "/")));
    found = switches;
  }
  return found;
}

Strings slurm_switches(const Environment& env) {
  // Such as "switch.switch.node". The node's own name may have dots.
  const auto pattern = split(value_of(env, "SLURM_TOPOLOGY_ADDR_PATTERN"), '.');
  auto names = split(value_of(env, "SLURM_TOPOLOGY_ADDR"), '.');
  const auto levels = pattern.empty() ? names.size() : std::min(pattern.size(), names.size());
  names.resize(levels == 0 ? 0 : levels - 1);
  // A level that has no switch above this node is left blank.
  std::erase(names, "");
  return names;
}

}  // namespace gpulaunch
