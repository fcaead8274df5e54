#include <unistd.h>

#include <csignal>
#include <random>

#include "launcher/agent/agent.hpp"
#include "launcher/agent/server_link.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/socket.hpp"
#include "launcher/base/status.hpp"
#include "launcher/cli/help.hpp"
#include "launcher/inventory/devices.hpp"
#include "launcher/inventory/gpus.hpp"
#include "launcher/inventory/machine.hpp"
#include "launcher/inventory/snapshot.hpp"
#include "launcher/inventory/system.hpp"
#include "launcher/process/keeper.hpp"
#include "launcher/process/probe.hpp"
#include "launcher/tools/tools.hpp"
#include "plugins/cuda_compat/plugin.hpp"
#include "plugins/health/plugin.hpp"
#include "plugins/network/plugin.hpp"

namespace gpulaunch {
namespace {

std::vector<BuiltinPlugin> builtin_plugins() { return {cuda_compat::plugin(), network::plugin(), health::plugin()}; }

[[noreturn]] void run_probe(const std::string& name) {
  const auto builtins = builtin_plugins();
  if (const auto* plugin = find_by(builtins, &BuiltinPlugin::name, name)) {
    serve_plugin(*plugin);
  } else {
    auto agent = JsonLines::standard();
    const auto query = agent.receive().value_or(Json::object());
    const auto env = current_environment();
    agent.send(name == "gpus" ? Json(discover_gpus(env, from_seconds(query.value("fabric_seconds", 0.0))))
                              : Json(discover_system(query.get<SystemQuery>(), env)));
  }
  // Vendor libraries' exit handlers are slow, and can hang.
  ::_exit(exit_status::success);
}

std::string random_uuid() {
  std::random_device random;
  return text("{:08x}-{:04x}-4{:03x}-{:04x}-{:04x}{:08x}", random(), random() >> 16U, random() >> 20U,
              0x8000U | (random() >> 18U), random() >> 16U, random());
}

Surroundings look_around(const Environment& env) {
  Surroundings here{.env = env,
                    .host = host_name(),
                    .stderr_id = destination_id(Stream::err),
                    .is_init = ::getpid() == 1,
                    .fresh_id = random_uuid()};
  if (!env.contains("MASTER_ADDR")) return here;
  for (const auto& nic : read_nics(Tree()))
    append(here.own_addresses, collect(nic.addresses, &InterfaceAddress::address));
  return here;
}

void check_sources(const Settings& settings) {
  for (const auto& plugin : builtin_plugins()) {
    if (plugin.check_site != nullptr) plugin.check_site(job_info(settings));
  }
  const Tree tree(settings.sysroot);
  if (!tree.is_live() && !read_snapshot_manifest(tree) && !tree.exists("/sys"))
    throw UsageError(text("--sysroot: {} is not a snapshot: it has no sys directory", settings.sysroot));
}

// Better now than after the checks, or after a night's training.
void check_destinations(const Settings& settings) {
  std::error_code ignored;
  for (const auto& [flag, file] :
       {std::pair("--report", fs::path(settings.report_file)), {"--html", settings.html_file}}) {
    if (file.empty()) continue;
    if (fs::is_directory(file, ignored) ||
        ::access((path_exists(file) ? file : fs::absolute(file).parent_path()).c_str(), W_OK) != 0)
      throw UsageError(text("{}: cannot write {}", flag, file.string()));
  }
  const auto& logs = settings.output.log_dir;
  if (logs.empty() || logs == "/dev/null" || settings.mode != Mode::run) return;
  std::error_code error;
  fs::create_directories(logs, error);
  if (error && error != std::errc::no_space_on_device)
    throw UsageError(text("--log-dir: cannot make {}: {}", logs, error.message()));
}

std::vector<int> signals_to_forward(const Settings& settings) {
  auto signals = settings.workers.stop_signals;
  // Under nohup, a closed terminal must not end the job.
  struct sigaction hangup{};
  if (::sigaction(SIGHUP, nullptr, &hangup) == 0 && hangup.sa_handler == SIG_IGN) std::erase(signals, SIGHUP);
  append(signals, {SIGUSR1, SIGUSR2});
  return signals;
}

int launch(const Settings& settings, const Environment& env) {
  auto placement = place(settings, look_around(env));
  check_destinations(settings);
  Keeper keeper(signals_to_forward(settings));
  if (placement.local_nodes > 1) log::info(text("running all {} nodes on this machine", placement.local_nodes));
  for (const auto& warning : settings.warnings) log::warn(warning);

  Fd listener = placement.one_machine ? listen_for_nodes(placement.host, placement.port) : Fd();
  if (listener) placement.port = local_port(listener);
  Console console;
  const auto builtins = builtin_plugins();
  for (int index = 0; index < placement.local_nodes; ++index) {
    if (auto link = keeper.fork_agent()) {
      run_agent({settings,
                 placement,
                 builtins,
                 console,
                 env,
                 {index, placement.local_nodes},
                 std::move(*link),
                 std::exchange(listener, {})});
    }
    listener.reset();
  }
  return keeper.keep();
}

int run(const Strings& words) {
  if (words.size() == 2 && words.front() == probe_argument) run_probe(words.back());
  auto arguments = parse_arguments(words);
  auto& options = arguments.options;
  const auto print = [](const std::string& content) { return write_all(STDOUT_FILENO, content) == 0 ? 0 : 1; };
  if (options.contains("help")) return print(help_text());
  if (options.contains("version")) return print("gpulaunch " GPULAUNCH_VERSION "\n");
  if (options.contains("print-completion")) return print(completion_script(options["print-completion"].value));

  const auto env = current_environment();
  add_variables(options, env);
  auto configuration =
      options.contains("config") ? load_configuration(options["config"].value, env) : default_configuration();
  const auto settings = make_settings(std::move(arguments), std::move(configuration), env);
  check_sources(settings);
  raise_memlock_limit();
  log::route_to([](const std::string& line) { write_all(STDERR_FILENO, line); }, settings.verbosity);
  if (settings.tool == Tool::topo) return print(show_topology(settings, env));
  if (settings.tool == Tool::snapshot) return print(take_snapshot(settings, builtin_plugins(), env));
  return launch(settings, env);
}

}  // namespace
}  // namespace gpulaunch

int main(int argc, char** argv) {
  using namespace gpulaunch;
  try {
    reserve_standard_descriptors();
    return run({argv + 1, argv + argc});
  } catch (const LaunchError& error) {
    log::error(error.what());
    return error.status();
  } catch (const std::exception& error) {
    log::error(text("internal error: {}", error.what()));
    return exit_status::internal_error;
  }
}
