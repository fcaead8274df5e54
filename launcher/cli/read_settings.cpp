#include "launcher/cli/read_settings.hpp"

#include <csignal>

#include "launcher/base/ranges.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/base/status.hpp"
#include "launcher/cli/readers.hpp"

namespace gpulaunch {
namespace {

void refuse_python_plugins(const Lookup& given) {
  if (const auto* specs = given("logs-specs"); specs != nullptr && specs->value != "default") {
    reject(*specs,
           text("'{}' names a Python plug-in, which gpulaunch cannot load. Use --log-dir, --tee, --redirects and "
                "--log-line-prefix-template",
                specs->value));
  }
  if (const auto* handler = given("event-log-handler");
      handler != nullptr && !has(Strings{"null", "console"}, handler->value)) {
    reject(*handler, text("'{}' names a Python plug-in, which gpulaunch cannot load. Use --report FILE, or a gpulaunch "
                          "plugin",
                          handler->value));
  }
}

void check_flags_without_effect(const Lookup& given) {
  if (const auto* interval = given("monitor-interval")) to_duration(*interval);
  if (const auto* timeout = given("exit-barrier-timeout")) to_duration(*timeout, true);
  if (const auto* method = given("start-method")) to_choice(*method, {"spawn", "fork", "forkserver"});
}

void read_host_sources(const Lookup& given, Settings& settings) {
  const auto* list = given("hosts");
  const auto* file = given("hostfile");
  if (list != nullptr && file != nullptr && list->source == file->source)
    reject(*list, "this cannot be used with --hostfile");
  const auto* strongest = list != nullptr && (file == nullptr || list->source > file->source) ? list : file;
  if (strongest == nullptr) return;
  if (settings.rendezvous.local || settings.rendezvous.standalone) {
    if (strongest->source == Source::flag) reject(*strongest, "this cannot be used with --local or --standalone");
    return;
  }
  (strongest == list ? settings.hosts : settings.host_file) = *strongest;
}

void read_worker_count(const Given& count, WorkerSettings& settings) {
  const std::map<std::string, WorkersPer> words{
      {"gpu", WorkersPer::gpu}, {"cpu", WorkersPer::cpu}, {"auto", WorkersPer::gpu_or_cpu}};
  settings.count_is_given = true;
  const auto word = lower(trim(count.value));
  if (const auto found = words.find(word); found != words.end()) {
    settings.per = found->second;
  } else if (!word.empty() && std::isalpha(static_cast<unsigned char>(word.front())) != 0) {
    reject(count, text("gpulaunch counts only gpu, cpu and auto. For '{}', give the number of workers", count.value));
  } else {
    settings.per = WorkersPer::number;
    settings.count = to_integer(count, 1, max_workers_on_node);
  }
}

void read_stop_signals(WorkerSettings& settings, Strings& warnings) {
  for (const auto& name : split_list(settings.signals_text, ',')) {
    const auto signal = signal_number(upper(name));
    if (!signal || has(std::array{SIGKILL, SIGSTOP, SIGCHLD, SIGPIPE}, *signal)) {
      warnings.push_back(text("--signals-to-handle: {} is not a signal that can stop the job, and is left out", name));
    } else if (*signal != SIGUSR1 && *signal != SIGUSR2) {
      add_once(settings.stop_signals, *signal);
    }
  }
}

// An image's command is often "python train.py".
void take_interpreter(WorkerSettings& settings) {
  auto& words = settings.entrypoint;
  const auto name = words.size() > 1 ? fs::path(words.front()).filename().string() : "";
  if (!name.starts_with("python") ||
      name.find_first_not_of("0123456789.", std::string_view("python").size()) != std::string::npos)
    return;
  settings.python = words.front();
  words.erase(words.begin());
}

Launch read_launch(const Lookup& given, const WorkerSettings& settings) {
  if (given.on("run-path")) return Launch::run_path;
  if (given.on("module") && given.on("no-python")) throw UsageError("--module and --no-python cannot be used together");
  if (given.on("module")) return Launch::module;
  const bool names_a_program = settings.exec && settings.python.empty() && !settings.entrypoint.empty() &&
                               !settings.entrypoint.front().ends_with(".py");
  return given.on("no-python") || names_a_program ? Launch::program : Launch::script;
}

std::optional<Strings> read_preload(const Given* modules, const WorkerSettings& settings, Strings& warnings) {
  if (modules != nullptr && is_off(*modules)) return std::nullopt;
  auto names = modules != nullptr ? split_list(modules->value, ',') : Strings();
  for (const auto& name : names) {
    if (!is_variable_name(replace_all(name, ".", "_"))) reject(*modules, text("'{}' is not a module's name", name));
  }
  const bool has_python_options = !settings.entrypoint.empty() && settings.entrypoint.front().starts_with('-');
  const bool is_source =
      (settings.launch == Launch::script && !has_python_options) || settings.launch == Launch::module;
  if (is_source && !settings.exec) return names;
  if (modules != nullptr)
    warnings.emplace_back("--preload has no effect: it is for a script, or a module with --module");
  return std::nullopt;
}

WatchLevel to_watch_level(const Given& given) {
  if (lower(trim(given.value)) == "full") return WatchLevel::full;
  try {
    return to_switch(given) ? WatchLevel::on : WatchLevel::off;
  } catch (const UsageError&) {
    reject(given, text("'{}' is not off, on or full", given.value));
  }
}

WorkerSettings read_workers(const Lookup& given, const Environment& env, Strings entrypoint, Settings& all) {
  WorkerSettings settings{.entrypoint = std::move(entrypoint),
                          .exec = all.mode == Mode::run && given.on("exec"),
                          .virtual_local_rank = given.on("virtual-local-rank")};
  if (all.mode == Mode::run && !given.on("no-python") && !given.on("module")) take_interpreter(settings);
  settings.launch = read_launch(given, settings);
  if (all.rendezvous.get_nodes || all.mode != Mode::run || settings.exec) settings.per = WorkersPer::gpu_if_any;
  if (const auto* count = given.even_if_empty("nproc-per-node")) read_worker_count(*count, settings);
  if (all.mode == Mode::run) settings.preload = read_preload(given("preload"), settings, all.warnings);
  if (const auto* watch = given("watch")) settings.watch = to_watch_level(*watch);
  // After a flag, it may be that flag's value.
  if (const auto& words = settings.entrypoint; words.size() > 1 && !words.back().empty() &&
                                               trim(words.back()).empty() &&
                                               (words.size() == 2 || !words[words.size() - 2].starts_with('-')))
    all.warnings.push_back(text("the script's last argument is '{}'. {}", words.back(), cut_off_command_hint));
  if (const auto* role = given.even_if_empty("role")) settings.role = role->value;
  if (const auto* mode = given("numa-binding")) {
    settings.numa_binding = enum_named<NumaBinding>(to_choice(*mode, {"node", "socket", "exclusive", "core-complex"}));
  }
  if (const auto* signals = given("signals-to-handle")) settings.signals_text = signals->value;
  read_stop_signals(settings, all.warnings);
  const Given inherited{value_of(env, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"), "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"};
  const auto& grace = given("shutdown-timeout") != nullptr ? *given("shutdown-timeout") : inherited;
  if (!grace.value.empty()) settings.grace_seconds = to_duration(grace, true);
  settings.serves_timers = value_of(env, "TORCHELASTIC_ENABLE_FILE_TIMER") == "1";
  return settings;
}

OutputSettings read_output(const Lookup& given, const Environment& env) {
  OutputSettings settings;
  if (const auto* directory = given("log-dir")) settings.log_dir = directory->value;
  if (const auto* streams = given("redirects")) settings.redirects = to_stream_choice(*streams);
  if (const auto* streams = given("tee")) settings.tee = to_stream_choice(*streams);
  if (auto inherited = value_of(env, "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"); !inherited.empty()) {
    settings.prefix_template = std::move(inherited);
  }
  if (const auto* prefix = given("log-line-prefix-template")) settings.prefix_template = prefix->value;
  if (const auto* ranks = given("local-ranks-filter")) settings.local_ranks = to_ranks(*ranks);
  if (const auto* ranks = given("ranks-filter")) settings.ranks = to_ranks(*ranks);
  if (const auto* filters = given("duplicate-stdout-filters")) settings.stdout_filters = to_filters(*filters);
  if (const auto* filters = given("duplicate-stderr-filters")) settings.stderr_filters = to_filters(*filters);
  return settings;
}

CheckSettings read_checks(const Lookup& given, std::vector<PluginSpec> plugins) {
  CheckSettings settings;
  settings.repair = !given.on("no-repair");
  settings.require_rdma = given.on("require-rdma");
  settings.nccl = !given.on("no-nccl");
  settings.plugins = std::move(plugins);
  if (const auto* platform = given("platform")) settings.platform = lower(platform->value);
  if (settings.require_rdma && find_by(settings.plugins, &PluginSpec::name, "network") == nullptr)
    reject(*given("require-rdma"), "this needs the network plugin, which `plugins` leaves out");
  if (const auto* level = given("check"))
    settings.level = read_json_enum<CheckLevel>(to_choice(*level, {"off", "quick", "full"}));
  if (const auto* timeout = given("check-timeout")) settings.timeout_seconds = to_duration(*timeout);
  if (const auto* ids = given("ignore")) settings.policy.ignored = split_list(ids->value, ',');
  settings.policy.checks_off = settings.level == CheckLevel::off;
  settings.policy.strict = given.on("strict") && !settings.policy.checks_off;
  return settings;
}

std::string read_bad_hosts_file(const Given* file, const Environment& env) {
  if (file != nullptr) return is_off(*file) ? "" : file->value;
  const auto home = value_of(env, "HOME");
  auto state = value_of(env, "XDG_STATE_HOME");
  if (!state.starts_with('/')) state = home.empty() ? "" : home + "/.local/state";
  return state.empty() ? "" : state + "/gpulaunch/bad-hosts.json";
}

void refuse_supervision_with_exec(const Lookup& given, const Settings& settings) {
  for (const auto* name : {"max-restarts",
                           "log-dir",
                           "redirects",
                           "tee",
                           "log-line-prefix-template",
                           "local-ranks-filter",
                           "ranks-filter",
                           "duplicate-stdout-filters",
                           "duplicate-stderr-filters",
                           "numa-binding",
                           "virtual-local-rank",
                           "signals-to-handle",
                           "shutdown-timeout",
                           "store-allow",
                           "run-path",
                           "spares",
                           "node-timeout",
                           "hang-timeout",
                           "time-limit",
                           "stop-before",
                           "stop-signal",
                           "requeue",
                           "metrics-port",
                           "preload"}) {
    // PET_* variables may well be meant for a torchrun that the entrypoint starts.
    const auto* option = given(name);
    if (option == nullptr || option->source == Source::pet_variable) continue;
    const bool is_default = has(Strings{"max-restarts", "redirects", "tee", "requeue"}, name) && option->value == "0";
    const bool is_unused = std::string_view(name) == "preload" && is_off(*option);
    if (is_default || is_unused || (find_option(name)->is_switch() && !to_switch(*option))) continue;
    reject(*option, "this needs a launcher that stays to supervise the workers, so it cannot be used with --exec");
  }
  if (settings.rendezvous.nodes.min != settings.rendezvous.nodes.max) {
    throw UsageError("MIN:MAX needs a launcher that stays to supervise the workers, so it cannot be used with --exec");
  }
}

std::optional<HostPort> read_metrics_port(const Lookup& given, const Environment& env, const Settings& settings) {
  const Given torchruns{
      settings.mode == Mode::run && !settings.workers.exec ? value_of(env, "TORCHELASTIC_HEALTH_CHECK_PORT") : "",
      "TORCHELASTIC_HEALTH_CHECK_PORT"};
  const auto& port = given("metrics-port") != nullptr ? *given("metrics-port") : torchruns;
  if (port.value.empty()) return std::nullopt;
  if (!contains(port.value, ":")) return HostPort{"", to_integer(port, 1, UINT16_MAX)};
  auto where = to_host_port(port);
  if (!where.port || !IpAddress::parse(where.host)) reject(port, text("'{}' is not PORT or ADDRESS:PORT", port.value));
  return where;
}

std::string to_directory(const Given& given) {
  std::error_code ignored;
  if (!fs::is_directory(given.value, ignored)) reject(given, text("{} is not a directory", given.value));
  return real_path(given.value);
}

void check_operands(const Lookup& given, const std::string& subcommand, Settings& settings) {
  auto& operands = settings.workers.entrypoint;
  const bool has_one = !operands.empty() && !operands.front().empty();
  if (settings.rendezvous.backend && settings.tool == Tool::server)
    throw UsageError("gpulaunch server listens at --rdzv-endpoint, and is listed in no etcd or file");
  if (settings.mode == Mode::run) {
    if (!has_one) throw UsageError("no script to run; see gpulaunch --help");
    if (settings.reports.json)
      throw UsageError("--json is for doctor, env, topo and status. A run writes the same with --report FILE");
    if (const auto* sysroot = given("sysroot"))
      reject(*sysroot, "this is for doctor, env and topo. A job runs on this machine");
  } else if (settings.tool == Tool::snapshot) {
    if (!has_one || operands.size() > 1) throw UsageError("gpulaunch snapshot takes one directory, after any flags");
    settings.snapshot_dir = operands.front();
  } else if (settings.tool == Tool::status && operands.size() == 1 && parse_integer(operands.front()) > 0) {
    settings.status.slurm_job = operands.front();
  } else if (!operands.empty() && settings.tool != Tool::bad_hosts) {
    throw UsageError(text("gpulaunch {} runs no script, but was given '{}'", subcommand, operands.front()));
  }
}

}  // namespace

Settings make_settings(Arguments arguments, Configuration configuration, const Environment& env) {
  for (auto& [name, value] : configuration.options) give(arguments.options, *find_option(name), std::move(value));
  const Lookup given(arguments.options);
  refuse_python_plugins(given);
  check_flags_without_effect(given);

  // Not one braced initialiser: when a field throws, GCC 12 destroys the skipped ones before it twice.
  Settings settings;
  settings.tool = enum_named<Tool>(arguments.subcommand).value_or(Tool::none);
  settings.mode = settings.tool != Tool::none ? Mode::env : enum_named<Mode>(arguments.subcommand).value_or(Mode::run);
  settings.rendezvous = read_rendezvous(given, settings.warnings);
  read_host_sources(given, settings);
  read_topology(given, settings);
  settings.own_words = std::move(arguments.own_words);
  if (const auto* file = given("token-file")) settings.token_file = *file;
  settings.rendezvous.reachable =
      given("reachable") != nullptr ? given.on("reachable") : !value_of(env, "TORCHFT_LIGHTHOUSE").empty();
  settings.output = read_output(given, env);
  settings.checks = read_checks(given, std::move(configuration.plugins));
  settings.reports.json = given.on("json");
  settings.workers = read_workers(given, env, std::move(arguments.entrypoint), settings);
  if (const auto* file = given("report")) settings.reports.report_file = file->value;
  if (const auto* file = given("html")) {
    if (settings.mode == Mode::env) reject(*file, "this is for a run, and for gpulaunch doctor");
    settings.reports.html_file = file->value;
  }
  if (const auto* stacks = given("stacks"); stacks != nullptr && settings.tool != Tool::status)
    reject(*stacks, "this is for gpulaunch status");
  settings.status.with_stacks = given.on("stacks");
  // GPULAUNCH_WATCH is meant for jobs.
  settings.status.is_live =
      given("watch") != nullptr && given("watch")->source == Source::flag && settings.workers.watch != WatchLevel::off;
  if (const auto* file = given("events")) settings.reports.events_file = file->value;
  settings.metrics = read_metrics_port(given, env, settings);
  if (given.on("quiet")) settings.reports.verbosity = log::Verbosity::quiet;
  if (given.on("verbose")) settings.reports.verbosity = log::Verbosity::verbose;

  if (const auto* directory = given("site-dir")) settings.site_dir = to_directory(*directory);
  if (const auto* directory = given("sysroot")) settings.sysroot = to_directory(*directory);
  // A snapshot's hosts are not ours.
  if (settings.sysroot.empty()) settings.bad_hosts_file = read_bad_hosts_file(given("bad-hosts-file"), env);
  check_operands(given, arguments.subcommand, settings);
  if (settings.workers.exec) refuse_supervision_with_exec(given, settings);
  if (settings.mode == Mode::run) read_time_limit(given, env, settings);
  return settings;
}

JobInfo job_info(const Settings& settings) {
  return {.command = settings.mode,
          .check = settings.checks.level,
          .repair = settings.checks.repair,
          .python = settings.workers.launch != Launch::program,
          .asked_for_gpus = settings.workers.per == WorkersPer::gpu,
          .require_rdma = settings.checks.require_rdma,
          .platform = settings.checks.platform,
          .site_dir = settings.site_dir,
          .sysroot = settings.sysroot,
          .nccl = settings.checks.nccl,
          .reachable = settings.rendezvous.reachable,
          .watch = settings.mode == Mode::run && !settings.workers.exec ? settings.workers.watch : WatchLevel::off};
}

}  // namespace gpulaunch
