#include "launcher/commands/run.hpp"

#include <csignal>

#include "launcher/agent/agent.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/inventory/devices.hpp"
#include "launcher/model/function_call.hpp"
#include "launcher/net/connect.hpp"
#include "launcher/net/socket.hpp"
#include "launcher/other_launchers/hand_over.hpp"
#include "launcher/placement/mistakes.hpp"
#include "launcher/placement/slurm.hpp"
#include "launcher/placement/starters.hpp"
#include "launcher/placement/switches.hpp"
#include "launcher/process/keeper.hpp"
#include "launcher/server/server_process.hpp"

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

LaunchContext read_context(const Settings& settings, const Environment& env, const std::optional<SshNode>& over_ssh) {
  LaunchContext here;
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
  here.sagemaker_resources = read_file("/opt/ml/input/config/resourceconfig.json").value_or("");
  for (const auto* name : {"LSB_DJOB_HOSTFILE", "PBS_NODEFILE"}) {
    if (env.contains(name)) here.batch_hosts = read_file(env.at(name));
  }
  if (const auto& list = settings.hosts) here.hosts = parse_hosts(list->value, list->place);
  if (const auto& file = settings.host_file)
    here.hosts = parse_host_file(read_named_file(*file, 16U << 20U), file->value);
  return here;
}

// As with torchrun, that of --local-addr or of the host's name. Else that of the default route, or any other.
std::optional<std::string> outward_address(const RendezvousSettings& settings) {
  auto nics = read_nics(Tree());
  std::erase_if(nics, [](const Nic& nic) { return nic.loopback || !nic.running; });
  std::ranges::stable_partition(nics, &Nic::default_route);
  const auto named = settings.endpoint ? settings.endpoint->host : settings.master_addr.value_or("");
  Strings candidates;
  for (const auto& name : {settings.local_addr, named, host_name()}) {
    if (!name.empty()) append(candidates, look_up_host(name));
  }
  for (const auto& nic : nics) append(candidates, collect(nic.addresses, &InterfaceAddress::address));
  for (const auto& address : candidates) {
    if (has_address(nics, address) && !IpAddress::parse(address).value_or(IpAddress()).is_link_local()) return address;
  }
  return std::nullopt;
}

// The part of a placement that needs a name server, or Slurm's controller.
void settle_address(Placement& placement, const RendezvousSettings& settings, const Environment& env) {
  if (placement.loopback_only) {
    const auto address = settings.reachable ? outward_address(settings) : std::nullopt;
    placement.host = address.value_or(placement.host);
    placement.loopback_only = !address;
  } else if (placement.answers_for_slurm && !settings.has_address()) {
    placement.host = locate_slurm_node(placement.host, env);
  }
}

Strings read_switches(Settings& settings, const Environment& env) {
  if (const auto& path = settings.topology) return parse_switches(path->value, path->place);
  const auto& file = settings.topology_file;
  if (!file) return slurm_switches(env);
  const Strings own_names{host_name(), value_of(env, "SLURMD_NODENAME")};
  const auto switches = find_switches(read_named_file(*file, 16U << 20U), file->value, own_names);
  if (!switches) settings.warnings.push_back(text("{}: {} has no line for {}", file->place, file->value, host_name()));
  return switches.value_or(slurm_switches(env));
}

// Of the Python package, whose job must not outlive it.
void die_with_caller(Environment& env) {
  if (const auto caller = env.extract(function_call::caller_variable))
    die_with(static_cast<pid_t>(parse_integer(caller.mapped()).value_or(0)));
}

// Better now than after the checks, or after a night's training.
void check_destinations(const Settings& settings) {
  std::error_code ignored;
  for (const auto& [flag, file] : {std::pair("--report", fs::path(settings.reports.report_file)),
                                   {"--html", settings.reports.html_file},
                                   {"--events", settings.reports.events_file}}) {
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

void respect_nohup(std::vector<int>& stop_signals) {
  struct sigaction hangup{};
  if (::sigaction(SIGHUP, nullptr, &hangup) == 0 && hangup.sa_handler == SIG_IGN) std::erase(stop_signals, SIGHUP);
}

// Only a job that has succeeded gives a node 0, unless a program has taken its place or its output is the result.
bool any_failure_counts(const Settings& settings) { return settings.workers.exec || settings.mode != Mode::run; }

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
               const Environment& env, Fd control, Instant launched, const CallerSetup& caller) {
  check_destinations(settings);
  const auto site_errors = read_site_errors(settings.site_dir);
  Fd listener =
      placement.one_machine ? listen_for_nodes(placement.loopback_only ? placement.host : "", placement.port) : Fd();
  if (listener) placement.port = local_port(listener);
  // Before the keeper, which then spares it.
  std::optional<StartersServer> server;
  if (listener && placement.starter_hosts_server)
    server.emplace(std::exchange(listener, {}),
                   StartersServer::Setup{settings.rendezvous.token, env, settings.rendezvous.store_clients});
  Keeper keeper({settings.workers.stop_signals, settings.workers.grace_seconds}, std::move(control));
  if (placement.local_nodes > 1) log::debug(text("running all {} nodes on this machine", placement.local_nodes));
  for (const auto& warning : settings.warnings) log::warn(warning);

  Fd metrics = listen_for_metrics(settings, placement, env);
  Console console;
  for (int index = 0; index < placement.local_nodes; ++index) {
    const NodeDirectories directories(env);
    if (auto link = keeper.fork_agent([directories] { directories.remove(); }))
      run_agent({{job_info(settings), settings.workers, settings.checks},
                 settings.rendezvous,
                 settings.output,
                 settings.reports,
                 placement,
                 builtins,
                 console,
                 env,
                 {index, placement.local_nodes},
                 directories,
                 std::move(*link),
                 std::exchange(listener, {}),
                 std::exchange(metrics, {}),
                 site_errors,
                 settings.stop,
                 launched,
                 settings.most_requeues,
                 settings.bad_hosts_file,
                 caller});
    listener.reset();
    metrics.reset();
  }
  return common_status(keeper.keep(), any_failure_counts(settings));
}

}  // namespace

std::string read_token(const std::optional<Given>& file, const Environment& env) {
  const Given source = file.value_or(Given{"", token_variable});
  const auto content = file ? read_named_file(*file, 4U << 10U) : value_of(env, token_variable);
  std::string token(trim(replace_all(content, "\xEF\xBB\xBF", "")));
  if ((file || !content.empty()) && token.size() < shortest_token)
    reject(source, text("a token has at least {} characters. Make one with: openssl rand -hex 32", shortest_token));
  return token;
}

int launch(Settings settings, const std::vector<BuiltinPlugin>& builtins, Environment env, Invocation invocation) {
  auto& rendezvous = settings.rendezvous;

  const auto began = Clock::now();
  die_with_caller(env);
  const auto step = take_over_from_srun(env);
  auto here = read_context(settings, env, invocation.over_ssh);
  if (step) here.gpus_owed = step->gpus;
  here.starter = step ? step->starter : invocation.over_ssh.value_or(SshNode()).starter;
  const auto launched = began - from_seconds(here.starter.age_seconds);
  auto placement = place(settings.mode, rendezvous, here);
  if (settings.workers.exec && placement.local_nodes > 1)
    throw UsageError("--exec makes this process one node's entrypoint, so it cannot start several nodes");
  look_for_mistakes(rendezvous, env, settings.checks.policy.ignored, placement);
  if (settings.mode == Mode::run) check_segments(rendezvous.segment, placement.nodes);
  const OuterJob job{settings.own_words, placement.nodes.max, rendezvous.has_count || !placement.one_machine,
                     rendezvous.get_nodes};
  const auto other_launcher = settings.mode == Mode::run ? recognise_launcher(settings.workers) : std::nullopt;
  if (other_launcher) refuse_misuse(*other_launcher, settings.workers, job);
  if (placement.waiting_hint.empty() && !other_launcher && !placement.one_command &&
      settings.workers.launch != Launch::program)
    placement.waiting_hint = look_for_a_stray_flag(settings.workers.entrypoint);
  respect_nohup(settings.workers.stop_signals);
  // Without a supervised run, there is nothing to outlive a node.
  if (any_failure_counts(settings)) placement.starter_hosts_server = false;

  if (rendezvous.token.empty() && (placement.starter != Starter::none || placement.one_machine))
    rendezvous.token = made_token_prefix + hexadecimal(random_bytes(32));
  if (placement.starter != Starter::none) {
    env[token_variable] = rendezvous.token;
    const StartOrder order{placement,
                           invocation.words,
                           env,
                           {settings.workers.stop_signals, settings.workers.grace_seconds},
                           rendezvous.join_seconds,
                           any_failure_counts(settings),
                           settings.workers.exec,
                           settings.mode != Mode::run,
                           launched};
    return placement.starter == Starter::srun ? start_with_srun(order) : start_over_ssh(order);
  }
  env.erase(token_variable);
  if (rendezvous.get_nodes && !settings.output.prefix_template)
    settings.output.prefix_template = "[${role_name}${rank}]:";
  settle_address(placement, rendezvous, env);
  default_worker_count(settings.workers, placement, invocation.over_ssh);
  placement.switches = read_switches(settings, env);
  if (other_launcher) {
    append(settings.warnings, adapt_to_launcher(*other_launcher, job, settings.workers, env));
  } else if (const auto doubt = doubt_shell_command(settings.workers, job); !doubt.empty()) {
    settings.warnings.push_back(doubt);
  }
  const CallerSetup caller{placement.one_machine || step || here.over_ssh, std::move(invocation.callers_files),
                           here.over_ssh.value_or(SshNode()).results_mark};
  return keep_nodes(settings, placement, builtins, env, std::move(invocation.control), launched, caller);
}

}  // namespace gpulaunch
