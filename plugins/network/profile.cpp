#include "plugins/network/profile.hpp"

#include "configs/platforms.hpp"
#include "launcher/sdk/data_file.hpp"
#include "launcher/sdk/values.hpp"
#include "plugins/network/rails.hpp"

namespace gpulaunch::network {
namespace {

std::string read_link_layer(DataTable& table) {
  const auto layer = lower(table.word("link_layer"));
  table.require(has(Strings{"", "infiniband", "ethernet"}, layer), "link_layer", "takes InfiniBand or Ethernet");
  if (layer.empty()) return "";
  return layer == "ethernet" ? "Ethernet" : "InfiniBand";
}

Strings read_paths(DataTable& table, const std::string& key) {
  auto paths = table.words(key);
  table.require(std::ranges::all_of(paths, [](const auto& path) { return path.starts_with('/'); }), key,
                "takes absolute paths");
  return paths;
}

template <class Variables>
Variables with_valid_names(DataTable& table, const std::string& key, Variables variables) {
  for (const auto& [name, value] : variables)
    table.require(is_variable_name(name), key, text("has '{}', which is not a variable's name", name));
  return variables;
}

std::vector<Match> read_matches(DataTable& parent) {
  std::vector<Match> matches;
  parent.each("match", [&](DataTable& table) {
    auto& match = matches.emplace_back();
    match.dmi = table.lists("dmi");
    for (const auto& [field, values] : match.dmi) {
      table.require(has(dmi_fields, field), "dmi",
                    text("has '{}', and takes {}", field, join({dmi_fields.begin(), dmi_fields.end()}, ", ")));
    }
    match.env = table.lists("env");
    match.pci = collect(table.words("pci"), lower);
    match.gpus = collect(table.words("gpus"), lower);
    match.paths = read_paths(table, "paths");
    match.link_layer = read_link_layer(table);
    match.least_gbps = table.number("least_gbps");
    match.least_interfaces = table.number("least_interfaces");
  });
  return matches;
}

VendorLibrary read_library(DataTable& table) {
  VendorLibrary library;
  library.names = table.words("names");
  table.require(!library.names.empty(), "names", "takes the library's file names");
  library.directories = read_paths(table, "directories");
  return library;
}

void read_transport(DataTable& table, VendorTransport& transport) {
  transport.names = table.words("names");
  table.require(!transport.names.empty() && !has(transport.names, ""), "names", "takes NCCL's names for the transport");
  transport.pin = table.flag("pin", true);
  transport.over_verbs = table.flag("over_verbs", false);
  transport.needs_rdma_device = table.flag("needs_rdma_device", false);
  transport.provider = table.word("provider");
  transport.install = table.word("install");
  transport.plugin.names = {"libnccl-net.so"};
  table.each("plugin", [&](DataTable& plugin) { transport.plugin = read_library(plugin); });
  table.each("library", [&](DataTable& library) { transport.libraries.push_back(read_library(library)); });
  table.each("needs", [&](DataTable& needs) {
    auto& requirement = transport.requirements.emplace_back();
    requirement.what = needs.word("what");
    requirement.paths = read_paths(needs, "paths");
    requirement.fix = needs.word("fix");
    needs.require(!requirement.paths.empty(), "paths", "takes the files of which one must exist");
  });
}

void read_variables(DataTable& table, VariableSet& set) {
  set.env = with_valid_names(table, "env", table.pairs("env"));
  set.files = with_valid_names(table, "files", table.lists("files"));
}

Profile read_profile(DataTable& root) {
  Profile profile;
  profile.name = lower(root.word("name"));
  root.require(!has(Strings{"", "none"}, profile.name), "name", "takes the platform's name, which cannot be 'none'");
  profile.title = root.word("title");
  profile.priority = root.number("priority");
  profile.interfaces = root.words("interfaces");
  profile.matches = read_matches(root);
  root.each("ports", [&](DataTable& ports) {
    profile.link_layer = read_link_layer(ports);
    profile.port_interfaces = ports.words("interfaces");
    profile.pin_gid = ports.flag("pin_gid", false);
  });
  root.each("transport", [&](DataTable& transport) { read_transport(transport, profile.transport); });
  root.each("script", [&](DataTable& script) {
    profile.scripts = read_paths(script, "paths");
    profile.script_env = with_valid_names(script, "env", script.pairs("env"));
  });
  read_variables(root, profile.variable_sets.emplace_back());
  root.each("variant", [&](DataTable& variant) {
    auto& set = profile.variable_sets.emplace_back();
    set.matches = read_matches(variant);
    set.with_script = variant.flag("with_script", false);
    read_variables(variant, set);
  });
  return profile;
}

template <class Values>
bool all_match(const std::map<std::string, Strings>& wanted, const Values& actual) {
  return std::ranges::all_of(wanted, [&](const auto& entry) {
    return actual.contains(entry.first) && matches_any(entry.second, actual.at(entry.first));
  });
}

bool holds(const Match& match, const Evidence& evidence) {
  const auto& inventory = evidence.inventory;
  auto ports = inventory.rdma_ports;
  std::erase_if(ports, [](const RdmaPort& port) { return !port.active; });
  const auto interfaces = std::ranges::count_if(inventory.nics, [](const Nic& nic) { return !nic.loopback; });
  const auto is_other_gpu = [&](const PciDevice& device) { return device.gpu && !matches_any(match.gpus, device.id); };
  return all_match(match.dmi, inventory.machine.dmi) && all_match(match.env, evidence.env) &&
         (match.pci.empty() ||
          std::ranges::any_of(inventory.machine.pci_ids, [&](const auto& id) { return matches_any(match.pci, id); })) &&
         (match.gpus.empty() || std::ranges::none_of(inventory.pci, is_other_gpu)) &&
         (match.link_layer.empty() || match.link_layer == best_link_layer(ports)) &&
         (match.least_gbps == 0 ||
          std::ranges::any_of(ports, [&](const RdmaPort& port) { return port.rate_gbps >= match.least_gbps; })) &&
         static_cast<double>(interfaces) >= match.least_interfaces &&
         (match.paths.empty() || !find_files(evidence.tree, match.paths).empty());
}

}  // namespace

std::vector<Profile> load_profiles(const JobInfo& job) {
  std::vector<Profile> profiles;
  read_data_directory(fs::path(job.site_dir) / "platforms", [&](DataTable& root) {
    auto profile = read_profile(root);
    root.require(find_by(profiles, &Profile::name, profile.name) == nullptr, "name", "is that of another file here");
    profiles.push_back(std::move(profile));
  });
  for (const auto& [name, source] : embedded::platforms()) {
    read_data(source, name, [&](DataTable& root) {
      auto profile = read_profile(root);
      if (find_by(profiles, &Profile::name, profile.name) == nullptr) profiles.push_back(std::move(profile));
    });
  }
  std::ranges::stable_sort(profiles, std::greater(), &Profile::priority);
  if (!has(Strings{"", "none"}, job.platform) && find_by(profiles, &Profile::name, job.platform) == nullptr) {
    throw UsageError(
        text("--platform: '{}' is not one of none, {}", job.platform, join(collect(profiles, &Profile::name), ", ")));
  }
  return profiles;
}

Strings find_files(const Tree& tree, const Strings& patterns) {
  Strings found;
  for (const auto& pattern : patterns) append(found, tree.glob(pattern));
  if (!found.empty() || tree.is_live()) return found;
  for (const auto& pattern : patterns) {
    if (!matches_any({"/sys/*", "/proc/*", "/dev/*"}, pattern)) append(found, Tree().glob(pattern));
  }
  return found;
}

bool any_holds(const std::vector<Match>& matches, const Evidence& evidence) {
  return std::ranges::any_of(matches, [&](const Match& match) { return holds(match, evidence); });
}

const Profile* recognise(const std::vector<Profile>& profiles, const JobInfo& job, const Evidence& evidence) {
  if (!job.platform.empty()) return find_by(profiles, &Profile::name, job.platform);
  return find_by(profiles, [&](const Profile& profile) { return any_holds(profile.matches, evidence); }, true);
}

}  // namespace gpulaunch::network
