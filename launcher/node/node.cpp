#include "launcher/node/node.hpp"

#include <ranges>
#include "launcher/node/numa.hpp"
#include "launcher/node/reminder.hpp"

namespace gpulaunch {

Node::Node(Loop& loop, Reaper& reaper, NodeSettings settings, const std::vector<BuiltinPlugin>& builtins,
           const Environment& env, const Placement& placement, LocalNode local, std::string scratch)
    : loop_(loop),
      settings_(std::move(settings)),
      placement_(placement),
      local_(local),
      prints_progress_(local.index == 0 && (!placement.one_command || placement.scheduler_index.value_or(0) == 0)),
      scratch_(std::move(scratch)),
      second_opinion_(loop, reaper, {second_opinion_plugin},
                      find_by(builtins, &BuiltinPlugin::name, second_opinion_plugin), settings_.checks),
      discovery_(loop, reaper, settings_, placement, prints_progress_),
      prepared_(env),
      info_{.host = local.count > 1 ? text("{}#{}", host_name(), local.index) : host_name()},
      auditing_(loop),
      setups_(prepared_) {
  for (const auto& spec : settings_.checks.plugins) {
    const auto* builtin = spec.command.empty() ? find_by(builtins, &BuiltinPlugin::name, spec.name) : nullptr;
    plugins_.emplace_back(loop, reaper, spec, builtin, settings_.checks);
  }
}

Request Node::request_for(const PluginRunner& plugin) const {
  Request request;
  request.job = settings_.job;
  request.node = info_;
  request.env = variables().env();
  request.scratch = scratch_;
  request.inventory = inventory_;
  if (const auto plans = plans_.find(plugin.name()); plans != plans_.end()) {
    request.plan = plans->second.plan;
    request.node_plan = plans->second.node_plan;
  }
  return request;
}

Async<> Node::survey() {
  show_progress("this node's devices and software");
  discovery_.start_neighbour_probe(variables().env());
  co_await prepare();
  co_await discover();
  if (!problem_) on_environment_();
  co_await inspect();
}

Async<> Node::survey_again() {
  co_await auditing_.close();
  settings_.job.restart = true;
  findings_ = lasting_findings_;
  info_.facts = {};
  plans_.clear();
  setups_ = prepared_;
  for (auto& plugin : plugins_) {
    if (auto obstacle = plugin.restore(info_.host)) findings_.push_back(std::move(*obstacle));
  }
  second_opinion_.restore(info_.host);
  co_await prepare();
  auto fresh = co_await discovery_.read_again(inventory_, variables().env());
  if (fresh) inventory_ = std::move(*fresh);
  co_await inspect();
}

Async<> Node::prepare() {
  for (auto& plugin : plugins_) {
    if (prepared_by_.contains(plugin.name())) continue;
    DescribeRequest request{request_for(plugin)};
    const auto answer = co_await plugin.call(request);
    append(findings_, answer.reply.findings);
  }
  for (auto& plugin : plugins_) {
    if (prepared_by_.contains(plugin.name()) || plugin.has_broken()) continue;
    PrepareRequest request{request_for(plugin)};
    auto answer = co_await plugin.call(request);
    if (answer.outcome != Outcome::ok) {
      append(findings_, answer.reply.findings);
      continue;
    }
    if (settings_.checks.repair) apply(plugin, answer.reply);
    prepared_ = setups_;
    prepared_by_.insert(plugin.name());
    keep_for_good(std::move(answer.reply.findings));
  }
}

void Node::apply(const PluginRunner& plugin, ChangesReply& reply) {
  for (const auto& change : reply.changes) {
    if (auto conflict = setups_.apply(plugin.name(), change, inventory_)) {
      conflict->node = info_.host;
      reply.findings.push_back(std::move(*conflict));
    }
  }
  settings_.checks.policy.apply(reply.findings);
}

void Node::keep_for_good(Findings findings) {
  settings_.checks.policy.apply(findings);
  append(lasting_findings_, findings);
  append(findings_, findings);
}

Async<> Node::discover() {
  const auto started = Clock::now();
  const std::function<void(const Discovered&)> meanwhile = [this](const Discovered& first) { guess_size(first); };
  auto found = co_await discovery_.run(variables().env(), meanwhile);
  inventory_ = std::move(found.inventory);
  problem_ = found.problem;
  found.resources.cpus = static_cast<int>(allowed_cpus().size());
  size_ = size_node(settings_.workers, placement_, local_, found.resources);
  info_.workers = size_.workers;
  settings_.job.workers_on_machine = size_.local_world_size * local_.count;
  take_share(found);
  prepared_ = setups_;
  fit_workers();
  append(found.findings, size_.findings);
  const auto& script = inventory_.script;
  const bool uses_gpus =
      settings_.checks.nccl && !script.asks_for_gloo && (script.names_gpus || settings_.job.command != Mode::run);
  if (uses_gpus) append(found.findings, judge_worker_count(size_));
  for (auto& finding : found.findings) finding.node = info_.host;
  if (local_.index == 0) append(found.findings, placement_.findings);
  keep_for_good(std::move(found.findings));
  log::debug(text("{}: discovery took {:.3f} s", info_.host, to_seconds(Clock::now() - started)));
}

// So that imports can begin while the driver starts. They begin again if the guess was wrong.
void Node::guess_size(const Discovered& first) {
  if (first.problem) return;
  inventory_ = first.inventory;
  Resources resources{listed_gpus(variables().env(), false)};
  if (!variables().env().contains("CUDA_VISIBLE_DEVICES")) resources.gpus.resize(inventory_.nvidia.device_nodes);
  resources.cpus = static_cast<int>(allowed_cpus().size());
  resources.is_jax = inventory_.python.jax;
  size_ = size_node(settings_.workers, placement_, local_, resources);
  on_environment_();
}

void Node::take_share(const Discovered& found) {
  const auto& share = size_.share;
  const auto& visible = found.resources.gpus;
  auto& gpus = inventory_.gpus;
  if (!gpus.empty()) gpus = collect(share.own, [&](int place) { return gpus[place]; });
  if (found.is_rocm) inventory_.amd_gpus = static_cast<int>(share.own.size());
  if (!share.hides_others) return;
  for (int ordinal = 0; auto& gpu : gpus) gpu.ordinal = ordinal++;
  const auto selectors = join(collect(share.own, [&](int place) { return visible[place].selector; }), ",");
  const auto why = text("this node's share of the machine's {}", counted(std::ssize(visible), "GPU"));
  setups_.assign("CUDA_VISIBLE_DEVICES", selectors, why);
  if (found.is_rocm) setups_.assign("HIP_VISIBLE_DEVICES", selectors, why);
  if (share.other_users > 0) {
    setups_.assign("NCCL_HOSTID", text("{}#{}", host_name(), local_.index + placement_.task.index),
                   "NCCL lets ranks share a GPU only when they count as separate hosts");
  }
}

void Node::fit_workers() {
  const auto& workers = settings_.workers;
  try {
    check_workers_fit(workers, info_.workers, static_cast<int>(size_.share.own.size()), variables().env());
    if (workers.numa_binding && settings_.job.command == Mode::run) {
      const auto nodes = collect(inventory_.gpus, [](const Gpu& gpu) { return read_numa_node("/", gpu.pci_address); });
      worker_cpus_ = bind_workers(*workers.numa_binding, info_.workers, nodes, read_cpu_topology("/"), allowed_cpus());
    }
  } catch (const LaunchError& error) {
    if (!problem_) problem_ = {error.status(), error.what()};
  }
}

void Node::hold_driver() {
  if (inventory_.gpus.empty()) return;
  // Holding takes 4 MiB of each GPU. With persistence mode it saves little, so it lasts only for an import of torch.
  const Duration time =
      inventory_.driver.persistence_mode == true ? 3s : from_seconds(settings_.checks.timeout_seconds);
  discovery_.hold_driver(variables().env(), time);
}

Async<> Node::inspect() {
  std::vector<PluginRunner*> auditors;
  for (auto& plugin : plugins_) {
    if (!plugin.has_hook(Hook::inspect)) continue;
    InspectRequest request{request_for(plugin)};
    const auto answer = co_await plugin.call(request);
    append(findings_, answer.reply.findings);
    info_.facts.set(plugin.name(), answer.reply.facts);
    if (answer.reply.audit && settings_.checks.level != CheckLevel::off) auditors.push_back(&plugin);
  }
  audits_ = !auditors.empty();
  audit_ = {};
  auditing_.start(audit(std::move(auditors)));
}

Async<> Node::audit(std::vector<PluginRunner*> plugins) {
  for (auto* plugin : plugins) {
    AuditRequest request{request_for(*plugin)};
    const auto answer = co_await plugin->call(request);
    append(audit_.findings, answer.reply.findings);
    if (answer.reply.facts.is_null()) continue;
    info_.facts.set(plugin->name(), answer.reply.facts);
    audit_.facts[plugin->name()] = dump_json(answer.reply.facts);
  }
}

Async<Audit> Node::finish_audits() {
  co_await auditing_.wait();
  co_return audit_;
}

Async<Answer<MeasureReply>> Node::measure(Measurement measurement, PluginRunner::OnOffer on_offer) {
  const auto& name = measurement.plugin;
  show_progress(measurement.label.empty() ? name : text("{}, {}", name, measurement.label));
  auto* plugin = name == second_opinion_.name() ? &second_opinion_ : find_by(plugins_, &PluginRunner::name, name);
  Answer<MeasureReply> answer{Outcome::failed, "the plugin does not measure on this node"};
  if (plugin == nullptr || !plugin->has_hook(Hook::measure)) co_return answer;
  MeasureRequest request{request_for(*plugin), std::move(measurement.input)};
  request.env = setups_[measurement.setup].env();
  request.timeout = measurement.timeout;
  const Reminder reminder(loop_, prints_progress_ ? measurement.waiting : "", settings_.checks);
  // Whatever made the collective fail, its next try is without our profiler.
  if (profiler_.has_failed) request.job.watch = WatchLevel::off;
  answer = co_await plugin->call(request, std::move(on_offer));
  if (answer.reply.profiler) profiler_ = *answer.reply.profiler;
  co_return answer;
}

void Node::deliver(const Exchanged& exchanged) {
  for (auto& plugin : plugins_) plugin.deliver(exchanged);
  second_opinion_.deliver(exchanged);
}

void Node::stop_measuring() {
  for (auto& plugin : plugins_) plugin.stop_measuring();
  second_opinion_.stop_measuring();
}

Async<Findings> Node::configure(std::map<std::string, Plans> plans, Setup setup) {
  plans_ = std::move(plans);
  setups_ = prepared_;
  setup_ = setup;
  Findings findings;
  for (auto& plugin : plugins_) {
    ConfigureRequest request{request_for(plugin)};
    auto answer = co_await plugin.call(request);
    apply(plugin, answer.reply);
    append(findings, answer.reply.findings);
  }
  adopt(setup);
  co_return findings;
}

void Node::adopt(Setup setup) {
  setup_ = setup;
  if (!problem_) on_environment_();
}

Async<Findings> Node::diagnose(FailureInput failure) {
  Findings findings;
  for (auto& plugin : plugins_) {
    DiagnoseRequest request{request_for(plugin), failure};
    const auto answer = co_await plugin.call(request);
    append(findings, answer.reply.findings);
  }
  // What was so from the start explains nothing.
  std::erase_if(findings, [this](const Finding& finding) {
    return find_by(findings_, &Finding::message, finding.message) != nullptr;
  });
  co_return condense(std::move(findings));
}

Async<> Node::close() {
  auditing_.cancel();
  co_await discovery_.probes().close();
  co_await auditing_.wait();
}

Async<Findings> Node::clean_up(FailureInput failure) {
  Findings findings;
  for (auto& plugin : std::views::reverse(plugins_)) {
    CleanupRequest request{request_for(plugin), failure};
    const auto answer = co_await plugin.call(request);
    append(findings, answer.reply.findings);
  }
  co_return condense(std::move(findings));
}

void Node::show_progress(const std::string& what) const {
  if (settings_.job.command == Mode::doctor && prints_progress_) log::info("checking " + what);
}

}  // namespace gpulaunch
