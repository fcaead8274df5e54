#include <unistd.h>

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/cli/help.hpp"
#include "launcher/commands/builtin_plugins.hpp"
#include "launcher/commands/commands.hpp"
#include "launcher/commands/run.hpp"
#include "launcher/inventory/machine.hpp"
#include "launcher/inventory/python.hpp"
#include "launcher/inventory/snapshot.hpp"
#include "launcher/node/discovery.hpp"
#include "launcher/placement/remote.hpp"
#include "launcher/process/probe.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/report/leave_cause.hpp"
#include "launcher/server/server_process.hpp"

namespace gpulaunch {
namespace {

[[noreturn]] void run_probe(const std::string& name) {
  const auto builtins = builtin_plugins();
  if (const auto* plugin = find_by(builtins, &BuiltinPlugin::name, name)) {
    plugin->serve();
  } else {
    serve_discovery(name);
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

int print(const std::string& content) {
  const int error = write_all(STDOUT_FILENO, content);
  if (error != 0) throw LaunchError(exit_status::output_failed, "cannot write to stdout: " + error_text(error));
  return exit_status::success;
}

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
  log::set_verbosity(settings.reports.verbosity);
  if (settings.tool == Tool::topo) return print(show_topology(settings, env));
  if (settings.tool == Tool::snapshot) return print(take_snapshot(settings, builtin_plugins(), env));
  if (settings.tool == Tool::bad_hosts) return print(manage_bad_hosts(settings, env));
  // The starter has read it, and the file may be on that machine alone.
  if (invocation.over_ssh) settings.token_file.reset();
  settings.rendezvous.token = read_token(settings.token_file, env);
  if (auto& backend = settings.rendezvous.backend; backend && backend->uses_tls)
    backend->python = choose_python(env, real_path("/proc/self/exe").parent_path()).executable;
  if (settings.tool == Tool::status) return print(show_status(settings, env));
  if (settings.tool == Tool::server) serve_jobs(settings);
  return launch(std::move(settings), builtin_plugins(), env, std::move(invocation));
}

int dispatch(const Strings& words) {
  if (words.size() == 2 && words.front() == probe_argument) run_probe(words.back());
  const auto only_word = words.size() == 1 ? words.front() : "";
  if (only_word == server_argument) serve_hosted_job();
  if (only_word == remote::identity_argument) return print(remote::identity_of(remote::own_program()) + '\n');
  Invocation invocation{words};
  if (only_word == remote::node_argument) {
    auto order = remote::accept_order(invocation.control);
    invocation.words = order.words;
    invocation.over_ssh = order.node;
    invocation.callers_files = std::move(order.callers_files);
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
  } catch (const std::exception& thrown) {
    const auto error = as_launch_error(thrown);
    log::error(error.what());
    leave_cause(current_environment(), error.what());
    return error.status();
  }
}
