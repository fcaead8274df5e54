#include "plugins/network/platform.hpp"

#include "launcher/sdk/values.hpp"
#include "plugins/libs/grammars.hpp"
#include "plugins/libs/loader.hpp"
#include "plugins/libs/mapped_file.hpp"
#include "plugins/libs/stack.hpp"
#include "plugins/network/profile.hpp"
#include "plugins/network/vendor_script.hpp"

namespace gpulaunch::network {
namespace {

constexpr std::string_view default_net_plugin = "libnccl-net.so";

// The interface that reaches the world, and the others, which a vendor's transport drives.
struct Roles {
  std::string control;
  Strings data;
};

Roles interface_roles(std::vector<Nic> nics) {
  std::erase_if(nics, [](const Nic& nic) {
    return nic.loopback || !nic.running || nic.addresses.front().address.starts_with("fe80:");
  });
  if (nics.empty()) return {};
  const auto* routed = find_by(nics, &Nic::default_route, true);
  Roles roles{routed != nullptr ? routed->name : nics.front().name};
  const auto is_hardware = [&](const Nic& nic) { return nic.name != roles.control && !nic.pci_address.empty(); };
  const bool any_hardware = std::ranges::any_of(nics, is_hardware);
  for (const auto& nic : nics) {
    if (any_hardware ? is_hardware(nic) : nic.name != roles.control) roles.data.push_back(nic.name);
  }
  std::ranges::sort(roles.data, natural_less);
  return roles;
}

// Nothing when the node lacks an interface that the text asks for.
std::optional<std::string> fill_in(std::string value, const Roles& roles) {
  if (!roles.control.empty()) value = replace_all(value, "{control}", roles.control);
  if (!roles.data.empty()) value = replace_all(value, "{data}", join(roles.data, ","));
  for (std::size_t i = 0; i < roles.data.size(); ++i)
    value = replace_all(value, text("{{data{}}}", i + 1), roles.data[i]);
  return contains(value, "{control}") || contains(value, "{data") ? std::nullopt : std::optional(value);
}

bool is_distributions(const fs::path& directory) {
  return matches_any({"/lib", "/lib64", "/lib/*-linux-gnu", "/usr/lib", "/usr/lib64", "/usr/lib/*-linux-gnu"},
                     real_path(directory));
}

// NCCL believes a topology file, down to its processors, so each GPU that it lists has to be at that address here.
bool describes_this_machine(const Tree& tree, const fs::path& topology) {
  constexpr std::string_view display_class = "0x03";
  const auto elements =
      split(replace_all(tree.holder_of(topology).read(topology, 1U << 20U).value_or(""), "'", "\""), '<');
  return std::ranges::all_of(elements, [&](const std::string& element) {
    const auto attribute = [&](std::string_view name) {
      const auto lead = text("{}=\"", name);
      const auto rest = contains(element, lead) ? element.substr(element.find(lead) + lead.size()) : "";
      return lower(rest.substr(0, rest.find('"')));
    };
    return !attribute("class").starts_with(display_class) ||
           tree.attribute(fs::path("/sys/bus/pci/devices") / attribute("busid") / "class").starts_with(display_class);
  });
}

class Resolver {
 public:
  Resolver(const Tree& tree, const Request& request, const Profile& profile, Reservations& reservations)
      : tree_(tree),
        request_(request),
        profile_(profile),
        transport_(profile.transport),
        reservations_(reservations),
        users_(users_variables(request)),
        roles_(interface_roles(request.inventory.nics)),
        title_(profile.title.empty() ? profile.name : profile.title) {}

  Platform resolve() {
    platform_.name = profile_.name;
    platform_.title = profile_.title;
    platform_.link_layer = profile_.link_layer;
    platform_.port_interfaces = profile_.port_interfaces;
    choose_interfaces();
    if (!transport_.names.empty()) prepare_transport();
    if (platform_.applies()) apply_profile(read_script());
    keep_users_libraries_first();
    if (!platform_.applies()) {
      platform_.variables.clear();
      platform_.library_path.clear();
    }
    return std::move(platform_);
  }

 private:
  void block(const std::string& id, const std::string& cause, const std::string& fix) {
    platform_.ready = false;
    reservations_.obstacles.push_back(
        {id, Severity::warning,
         text("this is {}, but NCCL cannot use its {} transport: {}", title_, platform_.transport, cause), fix});
  }

  void choose_interfaces() {
    for (const auto& pattern : profile_.interfaces) {
      for (const auto& nic : request_.inventory.nics) {
        if (pattern == "{control}" ? nic.name == roles_.control : matches_pattern(pattern, nic.name))
          add_once(platform_.interfaces, nic.name);
      }
    }
  }

  void prepare_transport() {
    platform_.transport = transport_.names.front();
    platform_.ready = true;
    platform_.pin = transport_.pin;
    platform_.over_verbs = transport_.over_verbs;
    platform_.provider = transport_.provider;
    check_users_choice();
    if (!platform_.ready) return;
    find_plugin();
    for (const auto& library : transport_.libraries) provide(library, library.names, false);
    for (const auto& [what, paths, fix] : transport_.requirements) {
      if (find_files(tree_, paths).empty())
        block("network.platform_incomplete", text("{} is missing (there is no {})", what, join(paths, " or ")), fix);
    }
    if (transport_.needs_rdma_device) check_devices();
  }

  void check_users_choice() {
    const auto refuse = [&](const std::string& name) {
      block("network.user_rdma_off", cite(users_, name) + " rules it out", "unset it, if you did not mean that");
    };
    const auto net = lower(given_value(users_, "NCCL_NET"));
    if (!net.empty() && !has(collect(transport_.names, lower), net)) refuse("NCCL_NET");
    const auto providers = given_value(users_, "FI_PROVIDER");
    if (!transport_.provider.empty() && !libfabric_selects(providers, transport_.provider)) refuse("FI_PROVIDER");
    if (users_.contains("NCCL_NET_PLUGIN") && wanted_plugins().empty()) refuse("NCCL_NET_PLUGIN");
  }

  [[nodiscard]] Strings wanted_plugins() const {
    if (!users_.contains("NCCL_NET_PLUGIN")) return transport_.plugin.names;
    auto names = net_plugin_names(users_);
    std::erase_if(names,
                  [&](const auto& name) { return !name.starts_with('/') && !has(transport_.plugin.names, name); });
    return names;
  }

  void find_plugin() {
    const auto name = provide(transport_.plugin, wanted_plugins(), true);
    if (name.empty() || name == default_net_plugin || users_.contains("NCCL_NET_PLUGIN")) return;
    // Every release takes the suffix, and only later ones take a file's name.
    constexpr std::string_view lead = "libnccl-net-";
    const auto value = name.starts_with(lead) ? fs::path(name.substr(lead.size())).stem().string() : name;
    platform_.variables["NCCL_NET_PLUGIN"] = {value, text("the {} profile, as the plugin is {}", profile_.name, name)};
  }

  // Images often have another vendor's plugin under the same file name.
  [[nodiscard]] bool is_this_transports(const fs::path& plugin) const {
    const libraries::MappedFile file(plugin);
    return std::ranges::any_of(transport_.names, [&](const auto& name) { return contains(file.bytes(), name); });
  }

  // Makes the loader find one of the names, and returns it.
  std::string provide(const VendorLibrary& library, const Strings& names, bool is_plugin) {
    for (const auto& name : names) {
      const auto loaded = libraries::find_library(name, request_.env);
      const auto installed = find_files(
          tree_, collect(library.directories, [&](const auto& directory) { return text("{}/{}", directory, name); }));
      const bool loads_installed = !loaded.empty() && std::ranges::any_of(installed, [&](const auto& path) {
        return real_path(path) == real_path(loaded.front().path);
      });
      if (loads_installed || (name.starts_with('/') && is_this_transports(name))) return name;
      if (is_plugin && !loaded.empty() && is_this_transports(loaded.front().path)) return name;
      // The distribution's copy is too old for the vendor's plugin. Any other was somebody's choice.
      if (!is_plugin && !loaded.empty() && (installed.empty() || !is_distributions(loaded.front().path.parent_path())))
        return name;
      if (installed.empty()) continue;
      if (is_plugin) plugin_ = installed.front();
      return put_on_path(installed.front()) ? name : "";
    }
    block("network.platform_incomplete",
          text("its {} is not on the library path{}", join(names, " or "),
               library.directories.empty() ? "" : ", nor in " + abbreviate(library.directories, 4)),
          transport_.install);
    return "";
  }

  bool put_on_path(const fs::path& library) {
    const std::string directory = library.parent_path();
    if (request_.job.repair) {
      add_once(platform_.library_path, directory);
      return true;
    }
    block("network.platform_incomplete",
          text("{} is not first on the library path, and --no-repair leaves it so", library.string()),
          text("put {} first in LD_LIBRARY_PATH", directory));
    return false;
  }

  // A vendor's directory holds more than it was added for. The user's entries stay ahead of it, as far as the last one
  // from which it would take a library. Only the plugin goes ahead of another vendor's of the same name.
  void keep_users_libraries_first() {
    auto& ours = platform_.library_path;
    Strings names;
    for (const auto& directory : ours) {
      for (const fs::path file : find_files(tree_, {directory + "/lib*.so*"})) {
        if (file.filename() != plugin_.filename()) names.push_back(file.filename());
      }
    }
    const auto is_shadowed = [&](const fs::path& entry) {
      return !is_distributions(entry) && !has(ours, entry) &&
             std::ranges::any_of(names, [&](const auto& name) { return path_exists(entry / name); });
    };
    auto ahead = split_list(value_of(repaired_environment(request_), "LD_LIBRARY_PATH"), ':');
    while (!ahead.empty() && !is_shadowed(ahead.back())) ahead.pop_back();
    const auto hides_plugin = [&](const fs::path& entry) { return path_exists(entry / plugin_.filename()); };
    if (!plugin_.empty() && std::ranges::any_of(ahead, hides_plugin))
      ahead.insert(ahead.begin(), plugin_.parent_path());
    append(ahead, ours);
    ours.clear();
    for (const auto& directory : ahead) add_once(ours, directory);
  }

  void check_devices() {
    auto ports = request_.inventory.rdma_ports;
    std::erase_if(ports, std::mem_fn(&RdmaPort::is_verbs));
    if (ports.empty() && tree_.is_live()) {
      block("network.rdma_unusable", "the kernel lists no RDMA device for it",
            "load the vendor's kernel driver on the host");
    } else if (!ports.empty() && find_by(ports, &RdmaPort::unusable, "") == nullptr) {
      block("network.rdma_unusable", text("{} cannot be opened ({})", ports.front().device, ports.front().unusable),
            "grant the container its /dev/infiniband devices");
    }
  }

  bool read_script() {
    const auto scripts = find_files(tree_, profile_.scripts);
    if (scripts.empty()) return false;
    const fs::path script = scripts.front();
    auto env = request_.env;
    for (const auto& [name, value] : profile_.script_env)
      env.emplace(name, replace_all(value, "{directory}", script.parent_path().string()));
    const auto effect =
        read_vendor_script(tree_.holder_of(script), script, env, request_.settings.at("script_timeout").get<double>());
    for (const auto& [name, value] : effect.variables) platform_.variables[name] = {value, script};
    for (const auto& directory : request_.job.repair ? effect.library_path : Strings())
      add_once(platform_.library_path, directory);
    if (!effect.problem.empty()) {
      reservations_.across_hosts.push_back(
          {"network.vendor_script_failed", Severity::warning,
           text("{} {}; the {} profile's own values stand in", script.string(), effect.problem, profile_.name),
           "source it by hand to see why, or install the vendor's package again"});
    }
    return effect.problem.empty();
  }

  void apply_profile(bool has_script) {
    platform_.pin_gid = profile_.pin_gid && !has_script;
    const auto source = text("the {} profile", profile_.name);
    for (const auto& set : reversed(profile_.variable_sets)) {
      if (has_script && !set.with_script) continue;
      if (!set.matches.empty() && !any_holds(set.matches, {tree_, request_.inventory, request_.env})) continue;
      for (const auto& [name, pattern] : set.env) {
        if (const auto value = fill_in(pattern, roles_)) {
          platform_.variables.emplace(name, UserSetting{*value, source});
        } else if (!users_.contains(name) && platform_.ready) {
          block("network.platform_incomplete", text("this node has too few network interfaces for {}", name),
                "attach the platform's data networks to the pod or the machine");
        }
      }
      for (const auto& [name, patterns] : set.files) name_file(name, patterns, source);
    }
  }

  void name_file(const std::string& name, const Strings& patterns, const std::string& source) {
    if (users_.contains(name) || has(files_sought_, name)) return;
    files_sought_.push_back(name);
    const auto found = find_files(tree_, patterns);
    for (const auto& file : found) {
      if (name == "NCCL_TOPO_FILE" && !describes_this_machine(tree_, file)) continue;
      platform_.variables.emplace(name, UserSetting{file, source});
      return;
    }
    if (!found.empty()) {
      reservations_.across_hosts.push_back(
          {"network.platform_file_missing", Severity::note,
           text("on {}, {} is left unset: {} lists GPUs that this machine does not have", title_, name, found.front()),
           "set it, if this machine has a file of its own"});
      return;
    }
    reservations_.across_hosts.push_back(
        {"network.platform_file_missing", Severity::note,
         text("on {}, {} should name {}, which is not here", title_, name, join(patterns, " or ")),
         "mount it from the host"});
  }

  const Tree& tree_;
  const Request& request_;
  const Profile& profile_;
  const VendorTransport& transport_;
  Reservations& reservations_;
  GivenVariables users_;
  Roles roles_;
  std::string title_;
  Strings files_sought_;
  fs::path plugin_;  // when its directory is one that we add
  Platform platform_;
};

}  // namespace

GivenVariables users_variables(const Request& request) {
  GivenVariables given;
  for (const auto& [name, value] : request.env) {
    if (matches_any({"NCCL_*", "GLOO_*", "UCX_*", "FI_*"}, name)) given[name] = {value, "the environment"};
  }
  for (const auto& [name, setting] : request.inventory.nccl_conf) {
    if (name.starts_with("NCCL_")) given.emplace(name, setting);
  }
  return given;
}

Strings net_plugin_names(const GivenVariables& given) {
  if (!given.contains("NCCL_NET_PLUGIN")) return {std::string(default_net_plugin)};
  Strings names;
  for (const auto& entry : split_list(given_value(given, "NCCL_NET_PLUGIN"), ',')) {
    if (lower(entry) != "none") names.push_back(contains(entry, ".so") ? entry : text("libnccl-net-{}.so", entry));
  }
  return names;
}

Platform resolve_platform(const Tree& tree, const Request& request, Reservations& reservations) {
  const auto profiles = load_profiles(request.job);
  const auto* profile = recognise(profiles, request.job, {tree, request.inventory, request.env});
  return profile != nullptr ? Resolver(tree, request, *profile, reservations).resolve() : Platform();
}

Environment with_library_path(Environment env, const Platform& platform) {
  auto entries = platform.library_path;
  append(entries, split(value_of(env, "LD_LIBRARY_PATH"), ':'));
  env["LD_LIBRARY_PATH"] = join(entries, ":");
  return env;
}

}  // namespace gpulaunch::network
