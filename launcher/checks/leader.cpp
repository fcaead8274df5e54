#include "launcher/checks/leader.hpp"

#include <cmath>

#include "launcher/base/log.hpp"
#include "launcher/base/parallel.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/base/threads.hpp"

namespace gpulaunch {
namespace {

// A plugin that keeps asking for rounds is stopped by whichever comes first.
constexpr std::size_t max_rounds = 128;
constexpr int timeouts_in_a_phase = 10;
constexpr double wiring_seconds = 30;

void add_summary(CheckReport& report, const std::string& plugin, Phase phase, const DecideReply& verdict,
                 Duration took = {}) {
  if (!verdict.summary.empty() || !verdict.details.is_null())
    report.summaries.push_back({plugin, phase, verdict.summary, verdict.details, to_seconds(took)});
}

Plans plans_for(std::size_t node, const DecideReply& verdict) {
  Plans plans;
  plans.plan = verdict.plan;
  if (!verdict.node_plans.empty()) plans.node_plan = verdict.node_plans[node];
  return plans;
}

// The result is most of it, and is moved rather than copied.
StepReport read_step_report(const std::string& payload) {
  auto json = parse_json(payload);
  auto result = std::move(json["outcome"]["result"]);
  auto report = json.get<StepReport>();
  report.outcome.result = std::move(result);
  return report;
}

bool is_about_gpus(const Failure& failure) {
  const auto words = lower(failure.exception.empty() ? failure.output : failure.exception);
  return std::ranges::any_of(std::array{"cuda", "nccl", "cublas", "cudnn", "acceleratorerror"},
                             [&](const char* name) { return contains(words, name); });
}

}  // namespace

Async<CheckReport> configure_alone(Node& node) {
  CheckReport report;
  report.findings = node.findings();
  report.strict = node.settings().checks.policy.strict;
  std::map<std::string, Plans> plans;
  for (auto& plugin : node.plugins()) {
    DecideRequest request{node.request_for(plugin)};
    request.nodes.push_back(node.info());
    request.checks = report.summaries;
    const auto answer = co_await plugin.call(request);
    append(report.findings, answer.reply.findings);
    plans[plugin.name()] = plans_for(0, answer.reply);
    add_summary(report, plugin.name(), Phase::choose, answer.reply);
  }
  const auto configured = co_await node.configure(std::move(plans), Setup::downgraded);
  append(report.findings, configured);
  const auto audits = co_await node.finish_audits();
  append(report.findings, audits.findings);
  co_return report;
}

double longest_decision_seconds(Node& node) {
  double seconds = 60;
  for (const auto& plugin : node.plugins()) seconds += plugin.timeout() + probe_margin_seconds;
  return seconds;
}

Leader::Leader(Loop& loop, Node& node, LeaderSettings settings, message::Lead lead, RunRound run_round)
    : loop_(loop),
      node_(node),
      settings_(settings),
      mode_(node.settings().job.command),
      checks_(node.settings().checks),
      lead_(std::move(lead)),
      run_round_(std::move(run_round)),
      policy_(checks_.policy) {}

Async<> Leader::read_members() {
  const auto read = [this] {
    members_ = collect_in_parallel(std::exchange(lead_.nodes, {}), [](message::RosterEntry entry) {
      auto report = parse_json(std::exchange(entry.payload, {})).get<NodeReport>();
      return Member{std::move(entry), std::move(report)};
    });
    for (const auto& member : members_) policy_.strict = policy_.strict || member.report.strict;
    nodes_ = take_node_infos(members_);
  };
  co_await compute(loop_, read);
}

Async<message::Verdict> Leader::run() {
  co_await read_members();
  bool suspects_a_node = false;
  if (lead_.after) suspects_a_node = co_await review(*lead_.after);
  report_.earlier_checks_stand = lead_.were_checked && !suspects_a_node;
  if (!report_.earlier_checks_stand) co_await check();
  if (goes_on() && mode_ == Mode::run) co_await wire();
  if (left_out_.empty()) leave_out_failed_hosts();
  co_return verdict();
}

Async<message::Verdict> Leader::check_only() {
  co_await read_members();
  co_await check();
  co_return verdict();
}

// True when the failure, or what the plugins make of it, points at hardware, or when a plugin has broken.
Async<bool> Leader::review(Failure failure) {
  Order order;
  order.step = Step::diagnose;
  order.task = failure;
  auto groups = everyone(order);
  const auto reports = co_await run_round(std::move(groups), longest_decision_seconds(node_));
  const bool has_broken_plugin =
      std::ranges::any_of(reports.front(), [](const StepReport& report) { return report.outcome.result == true; });
  const bool was_noticed = std::ranges::any_of(
      report_.findings, [](const Finding& finding) { return finding.severity <= Severity::warning; });
  for (auto& finding : std::exchange(report_.findings, {}))
    (finding.severity == Severity::error ? report_.findings : remarks_).push_back(std::move(finding));
  co_return has_broken_plugin || was_noticed || failure.kind == FailureKind::lost_node ||
      failure.kind == FailureKind::hang || is_about_gpus(failure);
}

Async<> Leader::inspect_again() {
  Order order;
  order.step = Step::inspect;
  auto groups = everyone(order);
  // A plugin may describe, prepare and inspect.
  const auto reports = co_await run_round(std::move(groups), 3 * longest_decision_seconds(node_));
  for (std::size_t node = 0; node < nodes_.size(); ++node) {
    auto inspection = reports.front()[node].outcome.result.get<Inspection>();
    nodes_[node].facts = Facts(std::move(inspection.facts));
    members_[node].report.audits = inspection.audits;
    members_[node].report.findings.clear();
  }
}

Async<> Leader::check() {
  if (lead_.is_restart) co_await inspect_again();
  for (const auto& member : members_) add(member.report.findings);
  add(compare_members(members_));
  if (goes_on()) co_await run_phase(Phase::choose);
  if (goes_on()) co_await configure();
  // At once, since a collective on a stack that is really broken may hang.
  if (needs_opinion()) co_await seek_opinion();
  if (goes_on() && checks_.level != CheckLevel::off) co_await run_phase(Phase::verify);
  if (goes_on() && std::ranges::any_of(members_, [](const Member& member) { return member.report.audits; }))
    co_await collect_audits();
  if (needs_opinion()) co_await seek_opinion();
  close_suspicions();
  // Last, since a launch prints only its first note.
  add(describe_ring(members_, lead_.segment));
}

Async<> Leader::collect_audits() {
  Order order;
  order.step = Step::audit;
  auto groups = everyone(order);
  const auto reports = co_await run_round(std::move(groups), longest_decision_seconds(node_));
  for (std::size_t node = 0; node < nodes_.size(); ++node) {
    for (const auto& [plugin, facts] : reports.front()[node].outcome.result.items())
      nodes_[node].facts.set_text(plugin, facts.get<std::string>());
  }
  co_await run_phase(Phase::audit);
}

void Leader::add(Findings findings) {
  policy_.apply(findings);
  append(report_.findings, findings);
}

bool Leader::has_proven_fault() const {
  const bool is_confirmed = ruling_ && ruling_->kind == Ruling::Kind::failed;
  return std::ranges::any_of(report_.findings, [&](const Finding& finding) {
    return policy_.is_fatal(finding) && (is_confirmed || !is_in_doubt(finding)) && !has(left_out_, finding.node);
  });
}

// The doctor goes on after an error, to show all that is wrong at once.
bool Leader::goes_on() const {
  return left_out_.empty() && (mode_ == Mode::doctor || !has_proven_fault()) &&
         std::ranges::none_of(members_, [](const Member& member) { return member.report.problem.has_value(); });
}

Async<> Leader::run_phase(Phase phase) {
  for (auto& plugin : node_.plugins()) {
    const bool everywhere =
        std::ranges::all_of(members_, [&](const Member& member) { return has(member.report.plugins, plugin.name()); });
    const bool takes_part = plugin.has_hook(Hook::decide) && (phase != Phase::audit || plugin.has_hook(Hook::audit));
    if (!everywhere || !takes_part || !goes_on()) continue;
    if (undecided_.contains(plugin.name())) {
      add(Findings(1, plugin.skipped(text("does not {}, since it broke in decide", name_of(phase)), "")));
    } else {
      co_await decide(plugin, phase);
    }
  }
}

Async<> Leader::decide(PluginRunner& plugin, Phase phase) {
  DecideRequest request{node_.request_for(plugin)};
  request.phase = phase;
  request.job.check = lead_.is_restart ? std::min(checks_.level, CheckLevel::quick) : checks_.level;
  request.nodes = nodes_;
  request.checks = report_.summaries;
  request.plan = choices_[plugin.name()].plan;
  request.expendable_nodes = expendable_nodes();
  const auto started = Clock::now();
  auto deadline = started + timeouts_in_a_phase * from_seconds(plugin.timeout());
  while (request.rounds.size() <= max_rounds && Clock::now() < deadline) {
    auto answer = co_await plugin.call(request);
    auto& reply = answer.reply;
    if (answer.outcome != Outcome::ok) undecided_.insert(plugin.name());
    add(reply.findings);
    if (phase == Phase::verify && find_by(reply.findings, &Finding::is_suspicion, true) != nullptr)
      a_test_failed_ = true;
    if (!reply.round) {
      add_summary(report_, plugin.name(), phase, reply, Clock::now() - started);
      co_await take_verdict(plugin, phase, std::move(reply));
      co_return;
    }
    deadline += from_seconds(reply.round->timeout.value_or(0));
    co_await measure(plugin, *reply.round);
    request.rounds.push_back(std::move(*reply.round));
    request.state = std::move(reply.state);
  }
  const auto rounds = counted(std::ssize(request.rounds), "round");
  add(Findings(1, plugin.breakage(Outcome::timed_out, text("came to no verdict in {}", rounds), "")));
}

Async<> Leader::measure(const PluginRunner& plugin, PluginRound& round) {
  const double seconds = round.timeout.value_or(plugin.timeout());
  auto groups = collect(round.groups, [&](const TaskGroup& group) {
    Assignment assignment{group.nodes};
    for (std::size_t i = 0; i < group.nodes.size(); ++i) {
      assignment.orders.push_back({.plugin = plugin.name(),
                                   .task = group.tasks.empty() ? group.task : group.tasks[i],
                                   .exchange = round.exchange,
                                   .timeout = seconds,
                                   .label = round.label,
                                   .waiting = round.waiting,
                                   .setup = setup_});
    }
    return assignment;
  });
  auto reports = co_await run_round(std::move(groups), seconds + probe_margin_seconds);
  for (std::size_t i = 0; i < reports.size(); ++i) {
    for (auto& report : reports[i]) round.groups[i].results.push_back(std::move(report.outcome));
  }
}

Async<> Leader::take_verdict(const PluginRunner& plugin, Phase phase, DecideReply verdict) {
  // Only configured nodes can be tried, so an earlier phase's word stands.
  const bool is_doubtful = phase != Phase::choose && std::ranges::any_of(verdict.findings, [&](const Finding& finding) {
                             return is_in_doubt(finding) && has(verdict.exclude, finding.node);
                           });
  bool excludes = true;
  if (is_doubtful) excludes = co_await confirm_exclusion(verdict.exclude);
  for (auto& finding : report_.findings) {
    if (excludes && is_in_doubt(finding) && has(verdict.exclude, finding.node)) finding.certainty = Certainty::proof;
  }
  if (excludes) consider_leaving_out(plugin.name(), verdict.exclude);
  if (phase == Phase::choose) choices_[plugin.name()] = std::move(verdict);
}

int Leader::expendable_nodes() const { return mode_ == Mode::run ? lead_.expendable : 0; }

// When every fault is one host's own, and the job can do without those hosts.
void Leader::leave_out_failed_hosts() {
  Strings hosts;
  for (const auto& finding : report_.findings) {
    if (!policy_.is_fatal(finding) || is_in_doubt(finding)) continue;
    if (find_by(nodes_, &NodeInfo::host, finding.node) == nullptr) return;
    add_once(hosts, finding.node);
  }
  if (std::ranges::count_if(nodes_, [&](const NodeInfo& node) { return has(hosts, node.host); }) > expendable_nodes())
    return;
  for (const auto& host : hosts)
    add({{"launcher.host_excluded", Severity::warning, "this node failed a check, so the job starts without it", "",
          host}});
  left_out_ = hosts;
}

void Leader::consider_leaving_out(const std::string& plugin, const Strings& hosts) {
  const auto staying = std::ranges::count_if(nodes_, [&](const NodeInfo& node) { return !has(hosts, node.host); });
  const auto id = plugin + ".host_excluded";
  if (staying == std::ssize(nodes_) || has(policy_.ignored, id)) return;
  const bool can_go_on = std::ssize(nodes_) - staying <= expendable_nodes();
  for (const auto& host : hosts) {
    if (can_go_on) {
      add({{id, Severity::warning, text("plugin {} found this node unfit, so the job starts without it", plugin), "",
            host}});
    } else {
      add({{id, Severity::error, text("plugin {} found this node unfit, and the job cannot do without it", plugin),
            "replace the node, or allow a smaller job with --nodes MIN:MAX", host}});
    }
  }
  if (can_go_on) left_out_ = hosts;
}

std::vector<Leader::Assignment> Leader::everyone(const Order& order) const {
  Assignment all{.orders = std::vector(nodes_.size(), order)};
  for (int node = 0; node < std::ssize(nodes_); ++node) all.nodes.push_back(node);
  return {std::move(all)};
}

Async<> Leader::configure() {
  Order order;
  order.step = Step::configure;
  // A downgrade can take nothing from a job without NCCL.
  order.setup = setup_ = could_use_nccl() ? Setup::ours : Setup::downgraded;
  auto groups = everyone(order);
  for (std::size_t node = 0; node < nodes_.size(); ++node) {
    for (const auto& [plugin, choice] : choices_) {
      if (!choice.plan.is_null() || !choice.node_plans.empty())
        groups.front().orders[node].plans[plugin] = plans_for(node, choice);
    }
  }
  const auto reports = co_await run_round(std::move(groups), longest_decision_seconds(node_));
  OpinionTerms terms{.require_rdma = checks_.require_rdma};
  // NCCL takes longer to start the more nodes there are.
  terms.timeout = checks_.timeout_seconds * std::max(1.0, std::log2(static_cast<double>(nodes_.size())) / 3);
  for (std::size_t node = 0; node < nodes_.size(); ++node) {
    terms.script_steers_nccl = terms.script_steers_nccl || members_[node].report.script_steers_nccl;
    const auto& result = reports.front()[node].outcome.result;
    if (!result.is_null()) terms.differences.add(result.get<SetupDifferences>());
  }
  if (!could_use_nccl()) terms.differences = {.from_users = terms.differences.from_users};
  opinion_ = SecondOpinion(std::move(terms));
}

Async<> Leader::adopt(Setup setup) {
  Order order;
  order.step = Step::adopt;
  order.setup = setup_ = setup;
  auto groups = everyone(order);
  co_await run_round(std::move(groups), wiring_seconds);
}

Async<> Leader::wire() {
  auto plan = plan_wiring(members_, settings_.port_is_promised && !lead_.needs_its_port, lead_.server_is_standalone);
  auto& wiring = plan.wiring;
  store_ = plan.store;
  if (!wiring.store_is_served) log::debug("rank 0 hosts the workers' store: " + plan.why_no_store);
  if (!wiring.store_is_served && settings_.store_is_restricted) {
    add({{"launcher.store_unrestricted", Severity::warning,
          text("--store-allow has no effect, because rank 0 hosts the store: {}", plan.why_no_store),
          "restrict MASTER_PORT with a firewall"}});
  }
  if (plan.needs_master_port || plan.needs_jax_port) {
    Order order;
    order.step = Step::reserve_ports;
    order.serves_store = plan.needs_master_port && wiring.store_is_served;
    // Every node dialled loopback.
    if (wiring.server_address.empty() && wiring.rank_zero_host.empty())
      order.host = members_.front().report.server_address;
    const std::vector<Assignment> rank_zero{{{0}, {order}}};
    const auto reports = co_await run_round(rank_zero, wiring_seconds);
    const auto ports = reports.front().front().outcome.result.get<ReservedPorts>();
    if (plan.needs_master_port) wiring.master_port = ports.master;
    if (plan.needs_jax_port) wiring.jax_port = ports.jax;
    if (plan.needs_master_port && !wiring.master_host.empty())
      co_await prove_reachable(wiring.master_host, ports.proof);
  }
  if (!plan.needs_master_port && !wiring.master_host.empty()) co_await prove_reachable(wiring.master_host, 0);
  report_.wiring = wiring;
}

Async<> Leader::prove_reachable(std::string host, int port) {
  Order order;
  order.step = Step::reach;
  order.host = std::move(host);
  order.port = port;
  auto groups = everyone(order);
  co_await run_round(std::move(groups), wiring_seconds);
}

Async<Leader::Reports> Leader::run_round(std::vector<Assignment> groups, double seconds) {
  message::OpenRound request;
  request.seconds = seconds;
  const auto write_orders = [&] {
    for (const auto& group : std::exchange(groups, {})) {
      request.groups.push_back(
          {group.nodes, collect_in_parallel(group.orders, [](const Order& order) { return dump_json(order); })});
    }
  };
  co_await compute(loop_, write_orders);
  const auto results = co_await run_round_(std::move(request));
  Reports reports;
  const auto read_reports = [&] {
    for (const auto& payloads : results.groups) {
      reports.push_back(collect_in_parallel(payloads, read_step_report));
      for (const auto& report : reports.back()) add(report.findings);
    }
  };
  co_await compute(loop_, read_reports);
  co_return reports;
}

message::Verdict Leader::verdict() {
  message::Verdict verdict{.run = mode_ == Mode::run && !node_.settings().workers.exec,
                           .store = store_,
                           .earlier_checks_stand = report_.earlier_checks_stand};
  if (has_proven_fault()) verdict.status = exit_status::check_failed;
  for (int rank = 0; rank < std::ssize(members_); ++rank) {
    const auto& member = members_[rank];
    if (has(left_out_, member.entry.host)) verdict.exclude.push_back(rank);
    if (const auto& problem = member.report.problem; problem && verdict.reason.empty()) {
      verdict.status = problem->status;
      verdict.reason =
          settings_.one_machine ? problem->message : text("on {}, {}", member.entry.host, problem->message);
    }
  }
  report_.strict = policy_.strict;
  report_.checks_repeat = !left_out_.empty();
  append(report_.findings, remarks_);
  report_.findings = condense(std::move(report_.findings));
  verdict.payload = dump_json(report_);
  return verdict;
}

}  // namespace gpulaunch
