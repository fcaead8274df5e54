#include "launcher/cli/read_settings.hpp"

#include <climits>
#include <csignal>

#include "launcher/base/ranges.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/base/status.hpp"

namespace gpulaunch {
namespace {

class Lookup {
 public:
  explicit Lookup(const GivenOptions& options) : options_(options) {}

  // Null when not given. Scripts pass `--flag=$UNSET` to torchrun, so an empty value is none.
  const Given* operator()(std::string_view name) const {
    const auto* given = even_if_empty(name);
    return given != nullptr && !given->value.empty() ? given : nullptr;
  }

  [[nodiscard]] const Given* even_if_empty(std::string_view name) const {
    if (find_option(name) == nullptr) throw std::logic_error(text("no option is named {}", name));
    const auto found = options_.find(name);
    return found == options_.end() ? nullptr : &found->second;
  }

  [[nodiscard]] bool on(std::string_view name) const { return (*this)(name) != nullptr && to_switch(*(*this)(name)); }

 private:
  const GivenOptions& options_;
};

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
  if (const auto* backend = given("rdzv-backend");
      backend != nullptr && !has(Strings{"static", "c10d"}, lower(backend->value))) {
    const auto suggestion = backend->value.starts_with("etcd") ? "" : did_you_mean(backend->value, {"static", "c10d"});
    reject(*backend,
           text("gpulaunch has its own rendezvous server, and no '{}' backend. Use --rdzv-backend c10d, with one "
                "of the nodes as --rdzv-endpoint{}",
                backend->value, suggestion));
  }
}

void check_flags_without_effect(const Lookup& given) {
  if (const auto* interval = given("monitor-interval")) to_duration(*interval);
  if (const auto* timeout = given("exit-barrier-timeout")) to_duration(*timeout, true);
  if (const auto* method = given("start-method")) to_choice(*method, {"spawn", "fork", "forkserver"});
}

void read_node_count(const Lookup& given, RendezvousSettings& settings) {
  const auto* nodes = given.even_if_empty("nodes");
  const auto* nnodes = given.even_if_empty("nnodes");
  if (nodes != nullptr && nnodes != nullptr && nodes->source == nnodes->source &&
      to_node_count(*nodes) != to_node_count(*nnodes)) {
    reject(*nodes, text("'{}' contradicts {} '{}'", nodes->value, nnodes->place, nnodes->value));
  }
  settings.get_nodes = nodes != nullptr && (nnodes == nullptr || nodes->source >= nnodes->source);
  settings.has_count = nodes != nullptr || nnodes != nullptr;
  if (const auto* count = settings.get_nodes ? nodes : nnodes) settings.nodes = to_node_count(*count);
}

// Quotes survive where no shell takes them off, and torchrun never reads the values that they spoil.
std::string unquoted(std::string_view value) {
  value = trim(value);
  const bool is_quoted = value.size() > 1 && value.front() == value.back() && contains("'\"", value.substr(0, 1));
  return std::string(is_quoted ? value.substr(1, value.size() - 2) : value);
}

void read_rdzv_conf(const Given& conf, RendezvousSettings& settings, Strings& warnings) {
  // All that torchrun's static and c10d backends read.
  const Strings known{"timeout",
                      "join_timeout",
                      "last_call_timeout",
                      "is_host",
                      "store_type",
                      "close_timeout",
                      "heartbeat_timeout",
                      "read_timeout",
                      "keep_alive_interval",
                      "keep_alive_max_attempt",
                      "use_libuv",
                      "rank"};
  std::map<std::string, Given> entries;
  for (const auto& item : split_list(unquoted(conf.value), ',')) {
    const auto equals = item.find('=');
    const std::string key(trim(item.substr(0, equals)));
    const auto value = equals == std::string::npos ? "" : unquoted(item.substr(equals + 1));
    if (key.empty() || value.empty()) reject(conf, text("'{}' is not KEY=VALUE", item));
    if (!has(known, key))
      warnings.push_back(text("{}: the key '{}' has no effect{}", conf.place, key, did_you_mean(key, known)));
    entries[key] = {value, text("{} {}", conf.place, key), conf.source};
  }
  for (const auto* key : {"timeout", "join_timeout"}) {
    if (entries.contains(key)) settings.join_seconds = to_duration(entries[key]);
  }
  if (entries.contains("last_call_timeout"))
    settings.last_call_seconds = to_duration(entries["last_call_timeout"], true);
  if (entries.contains("is_host")) settings.is_host = to_switch(entries["is_host"]);
  if (lower(entries["store_type"].value) == "file") {
    reject(entries["store_type"], "nodes meet over TCP. Leave this out, and give --rdzv-endpoint HOST:PORT");
  }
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

// It travels as JSON, in a connection's small first frame.
std::string to_run_id(const Given& id) {
  constexpr std::size_t longest = 8000;
  const auto sent = dump_json(id.value);
  if (parse_json(sent) != id.value) reject(id, "this is not UTF-8 text");
  if (sent.size() > longest) reject(id, text("this is longer than {} bytes", longest));
  return id.value;
}

// Where the job would otherwise meet on loopback, without a word.
void check_empty_addresses(const Lookup& given, const RendezvousSettings& settings, Strings& warnings) {
  if (settings.nodes.max == 1 || settings.standalone || settings.local || settings.endpoint || settings.master_addr)
    return;
  constexpr const char* problem = "the value is empty, so a shell variable is probably unset";
  const auto* master = given.even_if_empty("master-addr");
  if (master != nullptr && !settings.get_nodes && !settings.c10d)
    throw UsageError(text("{}: {}. Every node needs the address of node rank 0", master->place, problem));
  if (const auto* empty = master != nullptr ? master : given.even_if_empty("rdzv-endpoint"))
    warnings.push_back(
        text("{}: {}. The job has no address to meet at but this machine's or a scheduler's", empty->place, problem));
}

RendezvousSettings read_rendezvous(const Lookup& given, Strings& warnings) {
  RendezvousSettings settings{.local = given.on("local"), .standalone = given.on("standalone")};
  read_node_count(given, settings);
  if (const auto* conf = given("rdzv-conf")) read_rdzv_conf(*conf, settings, warnings);
  if (const auto* backend = given("rdzv-backend")) settings.c10d = lower(backend->value) == "c10d";
  if (const auto* endpoint = given("rdzv-endpoint"); endpoint != nullptr && !settings.standalone) {
    settings.endpoint = to_host_port(*endpoint);
  }
  if (const auto* port = given.even_if_empty("master-port")) settings.master_port = to_integer(*port, 0, UINT16_MAX);
  if (const auto* address = given("master-addr")) {
    const auto master = to_host_port(*address);
    if (master.port) reject(*address, text("'{}' holds a port. Give that as --master-port", address->value));
    settings.master_addr = master.host;
  }
  if (const auto* rank = given.even_if_empty("node-rank")) settings.node_rank = to_integer(*rank, 0, INT_MAX);
  if (const auto* id = given.even_if_empty("rdzv-id")) settings.run_id = to_run_id(*id);
  if (const auto* address = given("local-addr")) settings.local_addr = to_host_port(*address).host;
  if (const auto* timeout = given("join-timeout")) settings.join_seconds = to_duration(*timeout);
  if (const auto* restarts = given("max-restarts")) settings.max_restarts = to_integer(*restarts, 0, INT_MAX);
  if (const auto* spares = given("spares")) settings.spares = to_integer(*spares, 0, max_nodes_in_job);
  if (const auto* timeout = given("node-timeout")) {
    settings.node_timeout = to_duration(*timeout);
    if (settings.node_timeout < 1) reject(*timeout, "this is at least 1 second");
  }
  if (const auto* timeout = given("hang-timeout")) settings.hang_seconds = to_duration(*timeout, true);
  if (const auto* allowed = given.even_if_empty("store-allow")) {
    for (const auto& item : split(allowed->value.empty() ? " " : allowed->value, ',')) {
      const auto subnet = Subnet::parse(trim(item));
      if (!subnet) reject(*allowed, text("'{}' is not a network such as 10.0.0.0/8 or fd00::/64", trim(item)));
      settings.store_clients.push_back(*subnet);
    }
  }
  check_empty_addresses(given, settings, warnings);
  return settings;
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

bool is_off(const Given& given) { return lower(trim(given.value)) == "off"; }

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
  if (value_of(env, "TORCHELASTIC_ENABLE_FILE_TIMER") == "1") {
    all.warnings.emplace_back(
        "TORCHELASTIC_ENABLE_FILE_TIMER is set, but gpulaunch does not serve torchrun's file timers");
  }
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

// A configuration file may also be used outside Slurm.
void do_without_slurm(const Given& given, const std::string& problem, Strings& warnings) {
  if (given.source == Source::flag) reject(given, problem);
  warnings.push_back(text("{} has no effect: {}", given.place, problem));
}

void read_time_limit(const Lookup& given, const Environment& env, Settings& settings) {
  // Slurm's variables do not travel over ssh.
  const bool under_slurm = env.contains("SLURM_JOB_ID") && !settings.hosts && !settings.host_file;
  const auto* limit = given("time-limit");
  const auto* before = given("stop-before");
  const auto* signal = given("stop-signal");
  auto& plan = settings.stop;
  if (limit != nullptr) plan.limit_seconds = to_duration(*limit);
  if (before != nullptr) plan.before_seconds = to_duration(*before);
  if (limit != nullptr && before != nullptr && plan.before_seconds >= plan.limit_seconds)
    reject(*before, text("'{}' leaves no time to run within {} '{}'", before->value, limit->place, limit->value));
  const int number = signal != nullptr ? to_catchable_signal(*signal) : SIGTERM;
  if (const auto* requeues = given("requeue")) settings.most_requeues = to_integer(*requeues, 0, INT_MAX);
  if (settings.most_requeues > 0 && !under_slurm) {
    settings.most_requeues = 0;
    settings.warnings.push_back(text("{} has no effect: this is no Slurm job", given("requeue")->place));
  }
  const auto* other = before != nullptr ? before : signal;
  if (limit != nullptr || (other != nullptr && under_slurm)) {
    plan.signal = number;
  } else if (other != nullptr) {
    do_without_slurm(*other, "outside Slurm, this needs --time-limit", settings.warnings);
  }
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
