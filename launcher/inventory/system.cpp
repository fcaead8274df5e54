#include "launcher/inventory/system.hpp"

#include <pwd.h>
#include <unistd.h>

#include "launcher/base/status.hpp"
#include "launcher/inventory/devices.hpp"
#include "launcher/inventory/machine.hpp"
#include "launcher/inventory/pci.hpp"
#include "launcher/inventory/python.hpp"
#include "launcher/inventory/rdma_ports.hpp"
#include "launcher/inventory/script.hpp"
#include "launcher/inventory/snapshot.hpp"
#include "launcher/model/function_call.hpp"
#include "launcher/model/settings.hpp"

namespace gpulaunch {
namespace {

std::map<std::string, UserSetting> read_nccl_conf(const Tree& tree, const Environment& env) {
  constexpr const char* sites = "/etc/nccl.conf";
  Strings personal{value_of(env, "NCCL_CONF_FILE")};
  // From 2.30 NCCL's home is $HOME, and before that the password database's. Heeding both overrides neither.
  if (personal.front().empty()) {
    const auto* user = ::getpwuid(::getuid());
    personal = {value_of(env, "HOME") + "/.nccl.conf", text("{}/.nccl.conf", user != nullptr ? user->pw_dir : "")};
  }
  std::map<std::string, UserSetting> settings;
  for (const auto& file : personal) parse_nccl_conf(Tree().read(file).value_or(""), file, settings);
  parse_nccl_conf(tree.holder_of(sites).read(sites).value_or(""), sites, settings);
  // A snapshot has one file with all that is in force, since its reader has another home.
  std::string in_force;
  for (const auto& [name, setting] : settings) in_force += text("{}={}\n", name, setting.value);
  tree.save_as(sites, in_force);
  return settings;
}

std::string suspect_the_typing(const std::string& name) {
  if (trim(name).empty() || name.starts_with(" -")) return cut_off_command_hint;
  if (name.ends_with('\r')) return "It ends in a carriage return: save the shell script with Unix line endings";
  const auto starts_with = [&](std::string_view letter) { return name.starts_with(letter); };
  if (std::ranges::any_of(std::array{"\u2013", "\u2014", "\u00a0"}, starts_with))
    return "It starts with a typeset dash or space, as text from a web page has: type that flag again";
  return "";
}

std::optional<EntrypointProblem> check_program(const std::string& program, const Environment& env) {
  if (!contains(program, "/")) {
    if (find_on_path(program, env)) return std::nullopt;
    return EntrypointProblem{exit_status::not_found,
                             text("{} was not found on the PATH{}", program,
                                  path_exists(program) ? text("; did you mean ./{}?", program) : "")};
  }
  if (!path_exists(program)) return EntrypointProblem{exit_status::not_found, program + " was not found"};
  if (!is_executable(program)) return EntrypointProblem{exit_status::not_executable, program + " is not executable"};
  return std::nullopt;
}

std::optional<EntrypointProblem> check_entrypoint(const SystemQuery& query, const PythonEnvironment& python,
                                                  const Environment& env) {
  if (const auto& name = query.program.empty() ? query.script : query.program; !name.empty() && !path_exists(name)) {
    if (const auto hint = suspect_the_typing(name); !hint.empty())
      return EntrypointProblem{exit_status::not_found, text("the script '{}' was not found. {}", name, hint)};
  }
  if (!query.program.empty()) return check_program(query.program, env);
  if (!query.script.empty() && !path_exists(query.script)) {
    const auto hint = find_on_path(query.script, env)
                          ? "; to run a program from the PATH, add --no-python, or --exec if it starts its own workers"
                          : did_you_mean(query.script, {"doctor", "env", "topo", "snapshot", "server", "status"});
    return EntrypointProblem{exit_status::not_found, text("the script {} was not found{}", query.script, hint)};
  }
  if (!query.needs_python) return std::nullopt;
  if (python.executable.empty()) {
    return EntrypointProblem{exit_status::not_found,
                             "no Python was found. Activate an environment, or set PYTHON_EXEC"};
  }
  return check_program(python.executable, env);
}

}  // namespace

Inventory discover_hardware(const Tree& tree, const Environment& env, bool will_connect) {
  const auto manifest = read_snapshot_manifest(tree);
  Inventory inventory;
  inventory.network_id = read_network_id();
  inventory.nics = manifest && !will_connect ? manifest->nics : read_nics(tree);
  inventory.rdma_ports = read_rdma_ports(tree);
  inventory.machine = read_machine(tree);
  inventory.limits = manifest ? manifest->limits : read_limits();
  inventory.nvidia = read_nvidia_hardware(tree);
  inventory.nccl_conf = read_nccl_conf(tree, env);
  read_pci_bus(tree, inventory);
  if (!tree.is_live()) {
    inventory.driver.state = DriverState::unopened;
    inventory.gpus = describe_pci_gpus(tree, inventory.pci);
  }
  return inventory;
}

SystemDiscovery discover_system(const SystemQuery& query, const Environment& env) {
  auto inventory = discover_hardware(Tree(query.sysroot), env, query.will_connect);
  inventory.python = query.python.empty() ? choose_python(env, real_path("/proc/self/exe").parent_path())
                                          : PythonEnvironment{query.python, "the command"};
  auto problem = check_entrypoint(query, inventory.python, env);
  if (!problem && !inventory.python.executable.empty() && (query.wants_packages || inventory.nvidia.device_nodes > 0)) {
    find_packages(inventory.python, env, query.script.empty() ? real_path(".") : real_path(query.script).parent_path());
  }
  const auto function = fs::path(value_of(env, function_call::directory_variable)) / function_call::source_file;
  inventory.script =
      read_script(function.has_parent_path() && path_exists(function) ? Strings{function} : query.entrypoint,
                  inventory.python.search_path);
  inventory.python.prefers_jax = inventory.python.jax && inventory.script.imports_jax;
  return {std::move(inventory), std::move(problem)};
}

void parse_nccl_conf(std::string_view content, const std::string& source,
                     std::map<std::string, UserSetting>& settings) {
  for (const auto& line : split(content, '\n')) {
    const auto equals = line.find('=');
    if (line.starts_with('#') || equals == std::string::npos) continue;
    settings.emplace(line.substr(0, equals), UserSetting{line.substr(equals + 1), source});
  }
}

}  // namespace gpulaunch
