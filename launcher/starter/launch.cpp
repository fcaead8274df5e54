#include "launcher/starter/launch.hpp"

#include <csignal>

#include "launcher/agent/agent.hpp"
#include "launcher/agent/server_link.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/socket.hpp"
#include "launcher/base/status.hpp"
#include "launcher/inventory/devices.hpp"
#include "launcher/placement/schedulers.hpp"
#include "launcher/process/keeper.hpp"
#include "launcher/starter/starters.hpp"

namespace gpulaunch {
namespace {

// One that a fake server could guess from a node's first frame would be no use.
constexpr std::size_t shortest_token = 16;

std::string read_named_file(const Given& path, std::size_t limit) {
  auto content = read_file(path.value, limit + 1);
  if (!content) reject(path, text("cannot read {}: {}", path.value, error_text(errno)));
  if (content->size() > limit) reject(path, text("{} is over {} KiB", path.value, limit >> 10U));
  return std::move(*content);
}

std::string random_uuid() {
  const auto digits = hexadecimal(random_bytes(16));
  return text("{}-{}-4{}-a{}-{}", digits.substr(0, 8), digits.substr(8, 4), digits.substr(13, 3), digits.substr(17, 3),
              digits.substr(20));
}

Surroundings look_around(const Settings& settings, const Environment& env, const std::optional<SshNode>& over_ssh) {
  Surroundings here;
  here.env = env;
  here.host = host_name();
  here.over_ssh = over_ssh;
  here.stderr_id = destination_id(Stream::err);
  here.is_init = ::getpid() == 1;
  here.fresh_id = random_uuid();
  if (env.contains("KUBERNETES_SERVICE_HOST"))
    here.qualified_name = qualified_name(read_file("/etc/hosts").value_or(""), here.host);
  for (const auto& nic : env.contains("MASTER_ADDR") ? read_nics(Tree()) : std::vector<Nic>())
    append(here.own_addresses, collect(nic.addresses, &InterfaceAddress::address));
  if (over_ssh || settings.mode == Mode::env) return here;
  if (const auto& list = settings.rendezvous.hosts) here.hosts = parse_hosts(list->value, list->place);
  if (const auto& file = settings.rendezvous.host_file)
    here.hosts = parse_host_file(read_named_file(*file, 16U << 20U), file->value);
  return here;
}

// Better now than after the checks, or after a night's training.
void check_destinations(const Settings& settings) {
  std::error_code ignored;
  for (const auto& [flag, file] : {std::pair("--report", fs::path(settings.report_file)),
                                   {"--html", settings.html_file},
                                   {"--events", settings.events_file}}) {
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

void default_worker_count(WorkerSettings& workers, const Placement& placement, const std::optional<SshNode>& over_ssh) {
  if (workers.count_is_given) return;
  if (placement.counted_by_scheduler) workers.per = WorkersPer::gpu_if_any;
  if (!over_ssh || !over_ssh->slots) return;
  workers.per = WorkersPer::number;
  workers.count = *over_ssh->slots;
}

// The job does not need it, so a failure is a warning.
Fd listen_for_metrics(const Settings& settings, const Placement& placement, const Environment& env) {
  if (!settings.metrics || settings.mode != Mode::run || placement.task.index != 0) return {};
  const auto& [address, port] = *settings.metrics;
  // A kubelet asks from outside the pod.
  const bool stays_local = address.empty() && placement.loopback_only && !env.contains("KUBERNETES_SERVICE_HOST");
  try {
    return listen_on(stays_local ? "127.0.0.1" : address, port.value_or(0));
  } catch (const std::system_error& error) {
    log::warn(text("cannot serve /healthz and /metrics on port {}: {}", port.value_or(0), error.code().message()));
    return {};
  }
}

int keep_nodes(const Settings& settings, Placement placement, const std::vector<BuiltinPlugin>& builtins,
               const Environment& env, Fd control) {
  check_destinations(settings);
  Keeper keeper(signals_to_forward(settings), std::move(control));
  if (placement.local_nodes > 1) log::info(text("running all {} nodes on this machine", placement.local_nodes));
  for (const auto& warning : settings.warnings) log::warn(warning);

  Fd listener = placement.one_machine ? listen_for_nodes(placement.host, placement.port) : Fd();
  if (listener) placement.port = local_port(listener);
  Fd metrics = listen_for_metrics(settings, placement, env);
  Console console;
  for (int index = 0; index < placement.local_nodes; ++index) {
    if (auto link = keeper.fork_agent())
      run_agent({settings,
                 placement,
                 builtins,
                 console,
                 env,
                 {index, placement.local_nodes},
                 std::move(*link),
                 std::exchange(listener, {}),
                 std::exchange(metrics, {})});
    listener.reset();
    metrics.reset();
  }
  return keeper.keep();
}

}  // namespace

std::string read_token(const RendezvousSettings& settings, const Environment& env) {
  const auto& file = settings.token_file;
  const Given source = file.value_or(Given{"", token_variable});
  const auto content = file ? read_named_file(*file, 4U << 10U) : value_of(env, token_variable);
  std::string token(trim(replace_all(content, "\xEF\xBB\xBF", "")));
  if ((file || !content.empty()) && token.size() < shortest_token)
    reject(source, text("a token has at least {} characters. Make one with: openssl rand -hex 32", shortest_token));
  return token;
}

int launch(Settings settings, const std::vector<BuiltinPlugin>& builtins, Environment env, Invocation invocation) {
  auto& rendezvous = settings.rendezvous;

  const auto placement = place(settings, look_around(settings, env, invocation.over_ssh));

  if (rendezvous.token.empty() && (placement.starter != Starter::none || placement.one_machine))
    rendezvous.token = hexadecimal(random_bytes(32));
  if (placement.starter != Starter::none) {
    env[token_variable] = rendezvous.token;
    const StartOrder order{settings, placement, invocation.words, env, signals_to_forward(settings)};
    return placement.starter == Starter::srun ? start_with_srun(order) : start_over_ssh(order);
  }
  env.erase(token_variable);
  default_worker_count(settings.workers, placement, invocation.over_ssh);
  return keep_nodes(settings, placement, builtins, env, std::move(invocation.control));
}

}  // namespace gpulaunch
