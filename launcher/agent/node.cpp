#include "launcher/agent/node.hpp"

#include "launcher/agent/numa.hpp"
#include "launcher/agent/worker_command.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/inventory/gpus.hpp"
#include "launcher/process/probe.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t max_probe_reply = 16U << 20U;

SystemQuery system_query(const Settings& settings) {
  const auto& workers = settings.workers;
  if (settings.mode != Mode::run) {
    return {.wants_packages = true,
            .sysroot = settings.sysroot,
            .will_connect = settings.mode == Mode::doctor && settings.rendezvous.nodes.max > 1};
  }
  const auto& first = workers.entrypoint.front();
  if (workers.launch == Launch::program) return {.program = first};
  // Python's own options, and a name with a macro in it, are not paths.
  const bool is_path = workers.launch != Launch::module && !first.starts_with('-') && !contains(first, "$");
  return {.needs_python = true, .wants_packages = true, .script = is_path ? first : "", .python = workers.python};
}

}  // namespace

Node::Node(Loop& loop, Reaper& reaper, const Settings& settings, const std::vector<BuiltinPlugin>& builtins,
           Environment env, const Placement& placement, LocalNode local, std::string scratch)
    : loop_(loop),
      reaper_(reaper),
      settings_(settings),
      local_(local),
      neighbours_(placement.task),
      speaks_first_(local.index == 0 && (!placement.one_command || placement.scheduler_index.value_or(0) == 0)),
      scratch_(std::move(scratch)),
      info_{.host = local.count > 1 ? text("{}#{}", host_name(), local.index) : host_name()},
      prepared_(std::move(env)),
      variables_(prepared_),
      changed_(loop) {
  for (const auto& spec : settings.checks.plugins) {
    const auto* builtin = spec.command.empty() ? find_by(builtins, &BuiltinPlugin::name, spec.name) : nullptr;
    plugins_.emplace_back(loop, reaper, spec, builtin, settings.checks.timeout_seconds);
  }
}

Request Node::request_for(Hook hook, const std::string& plugin) const {
  Request request{.hook = hook,
                  .job = job_info(settings_),
                  .node = info_,
                  .env = variables_.env(),
                  .scratch = scratch_,
                  .inventory = inventory_,
                  .failure = failure_,
                  .reports_failure = reports_failure_};
  if (!probed_gpus_.empty()) request.env["CUDA_VISIBLE_DEVICES"] = probed_gpus_;
  if (const auto plans = plans_.find(plugin); plans != plans_.end()) {
    request.plan = plans->second.plan;
    request.node_plan = plans->second.node_plan;
  }
  return request;
}

Async<Answer> Node::call(PluginRunner& plugin, Request& request, std::function<void(const Json&)> on_offer) {
  Answer answer;
  if (cancelled_ && request.hook != Hook::diagnose && request.hook != Hook::cleanup) {
    answer.outcome = Outcome::stopped;
    co_return answer;
  }
  ++busy_;
  answer = co_await plugin.call(request, std::move(on_offer));
  --busy_;
  changed_.notify();
  settings_.checks.policy.apply(answer.reply.findings);
  co_return answer;
}

Async<Findings> Node::ask_all(Hook hook) {
  std::vector<PluginRunner*> order;
  for (auto& plugin : plugins_) {
    if (plugin.has_hook(hook)) order.push_back(&plugin);
  }
  if (hook == Hook::cleanup) std::ranges::reverse(order);
  const bool may_change = hook == Hook::configure || (hook == Hook::prepare && settings_.checks.repair);
  Findings findings;
  for (auto* plugin : order) {
    auto request = request_for(hook, plugin->name());
    auto answer = co_await call(*plugin, request);
    append(findings, answer.reply.findings);
    if (hook == Hook::inspect) info_.facts.set(plugin->name(), answer.reply.facts);
    if (hook == Hook::inspect && answer.reply.audit && settings_.checks.level != CheckLevel::off)
      auditors_.push_back(plugin);
    if (!may_change) continue;
    for (const auto& change : answer.reply.changes) {
      if (auto conflict = variables_.apply(plugin->name(), change, inventory_)) {
        conflict->node = info_.host;
        findings.push_back(std::move(*conflict));
      }
    }
  }
  settings_.checks.policy.apply(findings);
  co_return findings;
}

void Node::show_progress(const std::string& what) const {
  if (settings_.mode == Mode::doctor && speaks_first_) log::info("checking " + what);
}

Async<> Node::survey() {
  show_progress("this node's devices and software");
  findings_ = co_await ask_all(Hook::describe);
  const auto prepared = co_await ask_all(Hook::prepare);
  append(findings_, prepared);
  if (!cancelled_) co_await discover();
  share_with_neighbours();
  size_workers();
  prepared_ = variables_;
  if (!problem_ && !cancelled_) on_environment_();
  const auto inspected = co_await ask_all(Hook::inspect);
  append(findings_, inspected);
  settings_.checks.policy.apply(findings_);
  audit_is_over_ = false;
  start(loop_, audit());
}

Async<> Node::audit() {
  for (auto* plugin : auditors_) {
    auto request = request_for(Hook::audit, plugin->name());
    const auto answer = co_await call(*plugin, request);
    append(audit_.findings, answer.reply.findings);
    if (answer.reply.facts.is_null()) continue;
    info_.facts.set(plugin->name(), answer.reply.facts);
    audit_.outcome.result[plugin->name()] = dump_json(answer.reply.facts);
  }
  audit_is_over_ = true;
  changed_.notify();
}

Async<StepReport> Node::finish_audits() {
  co_await changed_.wait_for(audit_is_over_);
  co_return audit_;
}

Async<> Node::discover() {
  const auto started = Clock::now();
  const auto deadline = started + from_seconds(settings_.checks.timeout_seconds);
  Call system(loop_, reaper_, {.argv = probe_command("system"), .env = variables_.env()}, max_probe_reply);
  system.send(dump_json(system_query(settings_)) + '\n', true);
  probes_ = {&system};
  std::optional<Call> gpus;
  if (settings_.sysroot.empty()) {
    probes_.insert(&gpus.emplace(loop_, reaper_, Command{probe_command("gpus"), variables_.env()}, max_probe_reply));
    gpus->send(dump_json({{"fabric_seconds", settings_.checks.timeout_seconds / 2}}) + '\n', true);
  }
  ++busy_;
  const auto system_outcome = co_await system.wait(deadline);
  CallOutcome gpus_outcome;
  if (gpus) gpus_outcome = co_await gpus->wait(deadline);
  --busy_;
  probes_.clear();
  changed_.notify();
  take_system(system_outcome);
  if (gpus) take_gpus(gpus_outcome);
  log::debug(text("{}: discovery took {:.3f} s", info_.host, to_seconds(Clock::now() - started)));
}

void Node::take_system(const CallOutcome& outcome) {
  if (const auto trouble = describe_trouble(outcome, settings_.checks.timeout_seconds)) {
    problem_ = {
        exit_status::check_failed,
        text("the probe that reads this node's devices and Python {}. A file system may be hanging; if it is only "
             "slow, raise --check-timeout",
             *trouble)};
    return;
  }
  auto found = parse_json(last_lines(outcome.output, 1)).get<SystemDiscovery>();
  inventory_ = std::move(found.inventory);
  problem_ = std::move(found.entrypoint_problem);
}

void Node::take_gpus(const CallOutcome& outcome) {
  if (const auto trouble = describe_trouble(outcome, settings_.checks.timeout_seconds)) {
    inventory_.driver = {.state = outcome.end == CallOutcome::End::exited ? DriverState::crashed : DriverState::hung,
                         .problem = *trouble};
    return;
  }
  const auto found = parse_json(last_lines(outcome.output, 1)).get<GpuDiscovery>();
  inventory_.driver = found.driver;
  inventory_.gpus = gpu_share(found.gpus, local_);
  if (local_.count == 1 || found.gpus.empty()) return;
  variables_.assign("CUDA_VISIBLE_DEVICES", join(collect(inventory_.gpus, &Gpu::selector), ","),
                    text("this node's share of the machine's {}", counted(std::ssize(found.gpus), "GPU")));
  if (std::ssize(found.gpus) < local_.count) {
    variables_.assign("NCCL_HOSTID", info_.host, "NCCL lets ranks share a GPU only when they count as separate hosts");
  }
}

void Node::share_with_neighbours() {
  auto& gpus = inventory_.gpus;
  if (neighbours_.count == 1 || gpus.empty()) return;
  const auto& workers = settings_.workers;
  const auto each = workers.per == WorkersPer::number ? workers.count : std::ssize(gpus) / neighbours_.count;
  const auto& env = variables_.env();
  const bool has_its_own = env.contains("SLURM_GPUS_PER_TASK") || contains(value_of(env, "SLURM_TRES_PER_TASK"), "gpu");
  if (has_its_own || each == 0 || each * neighbours_.count > std::ssize(gpus)) {
    neighbours_ = {};
    return;
  }
  gpus = std::vector(gpus.begin() + neighbours_.index * each, gpus.begin() + (neighbours_.index + 1) * each);
  probed_gpus_ = join(collect(gpus, &Gpu::selector), ",");
}

void Node::size_workers() {
  const auto& workers = settings_.workers;
  const auto cpus = allowed_cpus();
  info_.workers = count_workers(workers, static_cast<int>(inventory_.gpus.size()), static_cast<int>(cpus.size()));
  try {
    check_workers_fit(workers, info_.workers, inventory_, variables_.env());
    if (workers.numa_binding && settings_.mode == Mode::run) {
      const auto nodes = collect(inventory_.gpus, [](const Gpu& gpu) { return read_numa_node("/", gpu.pci_address); });
      worker_cpus_ = bind_workers(*workers.numa_binding, info_.workers, nodes, read_cpu_topology("/"), cpus);
    }
  } catch (const LaunchError& error) {
    if (!problem_) problem_ = {error.status(), error.what()};
  }
}

Async<StepReport> Node::measure(Order order, GroupPlace place, std::function<void(const Json&)> on_offer) {
  StepReport report;
  show_progress(order.label.empty() ? order.plugin : text("{}, {}", order.plugin, order.label));
  auto* plugin = find_by(plugins_, &PluginRunner::name, order.plugin);
  if (plugin == nullptr || !plugin->has_hook(Hook::measure)) {
    report.outcome.outcome = Outcome::failed;
    report.outcome.problem = "the plugin does not measure on this node";
    co_return report;
  }
  auto request = request_for(Hook::measure, order.plugin);
  request.task = std::move(order.task);
  request.group = place;
  request.timeout = order.timeout;
  if (!order.exchange) on_offer = nullptr;
  auto answer = co_await call(*plugin, request, std::move(on_offer));
  report.outcome = {answer.outcome, std::move(answer.reply.result), answer.problem};
  report.findings = std::move(answer.reply.findings);
  report.halt = answer.reply.halt || (order.exchange && answer.outcome == Outcome::failed);
  co_return report;
}

void Node::deliver(const Exchanged& exchanged) {
  for (auto& plugin : plugins_) plugin.deliver(exchanged);
}

Async<Findings> Node::configure(std::map<std::string, Plans> plans) {
  plans_ = std::move(plans);
  variables_ = prepared_;
  auto findings = co_await ask_all(Hook::configure);
  if (!problem_ && !cancelled_) on_environment_();
  co_return findings;
}

Async<Findings> Node::diagnose(Json failure, bool reported_here) {
  reports_failure_ = reported_here;
  failure_ = std::move(failure);
  auto findings = co_await ask_all(Hook::diagnose);
  // What was so from the start explains nothing.
  std::erase_if(findings, [this](const Finding& finding) {
    return find_by(findings_, &Finding::message, finding.message) != nullptr;
  });
  failure_ = nullptr;
  co_return findings;
}

Async<Findings> Node::clean_up(Json failure) {
  failure_ = std::move(failure);
  return ask_all(Hook::cleanup);
}

void Node::halt() {
  for (auto& plugin : plugins_) plugin.stop(cancelled_);
  for (auto* probe : probes_) probe->stop();
}

Async<> Node::cancel() {
  cancelled_ = true;
  halt();
  while (busy_ > 0) co_await changed_.wait();
}

}  // namespace gpulaunch
