#include <unistd.h>

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/cli/help.hpp"
#include "launcher/inventory/gpus.hpp"
#include "launcher/inventory/machine.hpp"
#include "launcher/inventory/snapshot.hpp"
#include "launcher/inventory/system.hpp"
#include "launcher/process/probe.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/report/termination_log.hpp"
#include "launcher/starter/launch.hpp"
#include "launcher/starter/remote.hpp"
#include "launcher/tools/tools.hpp"
#include "plugins/builtin.hpp"

namespace gpulaunch {
namespace {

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

void check_sources(const Settings& settings) {
  for (const auto& plugin : builtin_plugins()) {
    if (plugin.check_site != nullptr) plugin.check_site(job_info(settings));
  }
  const Tree tree(settings.sysroot);
  if (!tree.is_live() && !read_snapshot_manifest(tree) && !tree.exists("/sys"))
    throw UsageError(text("--sysroot: {} is not a snapshot: it has no sys directory", settings.sysroot));
}

int print(const std::string& content) { return write_all(STDOUT_FILENO, content) == 0 ? 0 : 1; }

int run(Invocation invocation) {
  auto arguments = parse_arguments(invocation.words);
  auto& options = arguments.options;

  if (options.contains("help")) return print(help_text());
  if (options.contains("version")) return print("gpulaunch " GPULAUNCH_VERSION "\n");
  if (options.contains("print-completion")) return print(completion_script(options["print-completion"].value));

  const auto env = current_environment();
  add_variables(options, env);
  auto configuration =
      options.contains("config") ? load_configuration(options["config"].value, env) : default_configuration();
  auto settings = make_settings(std::move(arguments), std::move(configuration), env);
  check_sources(settings);
  raise_memlock_limit();
  log::route_to([](const std::string& line) { write_all(STDERR_FILENO, line); }, settings.verbosity);
  if (settings.tool == Tool::topo) return print(show_topology(settings, env));
  if (settings.tool == Tool::snapshot) return print(take_snapshot(settings, builtin_plugins(), env));
  // The starter has read it, and the file may be on that machine alone.
  if (invocation.over_ssh) settings.rendezvous.token_file.reset();
  settings.rendezvous.token = read_token(settings.rendezvous, env);
  if (settings.tool == Tool::status) return print(show_status(settings, env));
  if (settings.tool == Tool::server) serve_jobs(settings);
  return launch(std::move(settings), builtin_plugins(), env, std::move(invocation));
}

int dispatch(const Strings& words) {
  if (words.size() == 2 && words.front() == probe_argument) run_probe(words.back());
  const auto only_word = words.size() == 1 ? words.front() : "";
  if (only_word == remote::identity_argument) return print(remote::identity_of(remote::own_program()) + '\n');
  Invocation invocation{words};
  if (only_word == remote::node_argument) {
    const auto order = remote::accept_order(invocation.control);
    invocation.words = order.words;
    invocation.over_ssh = order.node;
  }
  return run(std::move(invocation));
}

}  // namespace
}  // namespace gpulaunch

int main(int argc, char** argv) {
  using namespace gpulaunch;
  try {
    reserve_standard_descriptors();
    return dispatch({argv + 1, argv + argc});
  } catch (const LaunchError& error) {
    log::error(error.what());
    write_termination_log(current_environment(), error.what());
    return error.status();
  } catch (const std::exception& error) {
    log::error(text("internal error: {}", error.what()));
    return exit_status::internal_error;
  }
}
