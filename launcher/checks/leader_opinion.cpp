// The leader's rounds for a second opinion. second_opinion.hpp decides which, and what they mean.
#include "launcher/base/ranges.hpp"
#include "launcher/checks/leader.hpp"

namespace gpulaunch {
namespace {

// Without GPUs, two workers show as much as many.
int ranks_of(const Member& member) {
  return std::min(member.entry.workers, member.report.gpus > 0 ? member.report.gpus : 2);
}

Opinion read_opinion(const NodeResult& answer, const std::string& host) {
  Opinion opinion{.result = OpinionResult::abandoned, .problem = "its test " + answer.problem};
  if (answer.outcome == Outcome::ok) opinion = answer.result.get<Opinion>();
  if (!opinion.passed()) opinion.problem = text("on {}, {}", host, opinion.problem);
  return opinion;
}

}  // namespace

bool Leader::could_use_nccl() const {
  return checks_.nccl && std::ranges::any_of(members_, [](const Member& m) { return m.report.gpus > 0; });
}

bool Leader::needs_opinion() const {
  if (ruling_ || checks_.level == CheckLevel::off || !goes_on() || has_proven_fault()) return false;
  return opinion_.compares() || std::ranges::any_of(report_.findings, [this](const Finding& finding) {
           return is_in_doubt(finding) && (finding.severity == Severity::error || a_test_failed_);
         });
}

Async<> Leader::seek_opinion() {
  const auto started = Clock::now();
  const Strings everywhere;
  auto next = opinion_.next();
  while (const auto* request = std::get_if<OpinionRequest>(&next)) {
    const auto asked = Clock::now();
    auto opinion = co_await ask_own_stack(*request, everywhere);
    if (has_proven_fault()) co_return;
    opinion_.hear(request->setup, std::move(opinion), to_seconds(Clock::now() - asked));
    next = opinion_.next();
  }
  ruling_ = std::get<Ruling>(next);
  Json details{{"workers_get", ruling_->setup}};
  for (const auto& [setup, opinion] : opinion_.heard()) details[std::string(name_of(setup))] = opinion;
  report_.summaries.push_back(
      {second_opinion_plugin, Phase::verify, ruling_->why, details, to_seconds(Clock::now() - started)});
  if (ruling_->setup != setup_) co_await adopt(ruling_->setup);
}

Async<Opinion> Leader::ask_own_stack(OpinionRequest request, Strings without_hosts) {
  std::vector<Assignment> groups(1);
  auto& [nodes, orders] = groups.front();
  OpinionTask task{.ranks = 0, .timeouts = request.timeouts};
  for (int node = 0; node < std::ssize(nodes_); ++node) {
    if (has(without_hosts, nodes_[node].host)) continue;
    nodes.push_back(node);
    task.ranks += ranks_of(members_[node]);
    task.over_gpus = task.over_gpus && members_[node].report.gpus > 0;
  }
  task.address = nodes_[nodes.front()].address;
  task.collective = task.ranks > 1 && checks_.nccl;
  const auto under = request.setup == Setup::users ? "your variables alone" : "gpulaunch's variables";
  for (const int node : nodes) {
    task.local_ranks = ranks_of(members_[node]);
    orders.push_back({.plugin = second_opinion_plugin,
                      .task = task,
                      .exchange = true,
                      .timeout = task.timeouts.at_most,
                      .label = text("the job's own stack under {}", under),
                      .waiting = text("a probe has doubts, and the job's own stack is trying an all-reduce under {}. "
                                      "It counts as hung after {:g} s without progress; --check off skips it",
                                      under, task.timeouts.starting),
                      .setup = request.setup});
    task.first_rank += task.local_ranks;
  }
  const auto hosts = collect(nodes, [this](int node) { return nodes_[node].host; });
  const auto reports = co_await run_round(std::move(groups), task.timeouts.at_most + probe_margin_seconds);
  std::vector<Opinion> opinions;
  for (const auto& report : reports.front()) opinions.push_back(read_opinion(report.outcome, hosts[opinions.size()]));
  auto opinion = combine(opinions);
  if (opinion.result == OpinionResult::wrong_values) {
    const Finding wrong{"launcher.wrong_values", Severity::error,
                        text("{} got wrong values: {}", opinion.stack, opinion.problem),
                        "a GPU, a link or this NCCL corrupts data. Do not train on these nodes until it is found"};
    add(Findings(1, proven(wrong)));
  }
  co_return opinion;
}

// Where the stack cannot be asked, the plugin's own repeated tests stand in.
Async<bool> Leader::confirm_exclusion(Strings hosts) {
  if (std::ranges::all_of(nodes_, [&](const NodeInfo& node) { return has(hosts, node.host); })) co_return true;
  const Strings everywhere;
  const auto request = opinion_.request(setup_);
  const auto without = co_await ask_own_stack(request, hosts);
  if (without.result == OpinionResult::unavailable) co_return true;
  const auto started = Clock::now();
  auto with = co_await ask_own_stack(request, everywhere);
  if (is_better_without(without, with)) co_return true;
  opinion_.hear(setup_, std::move(with), to_seconds(Clock::now() - started));
  co_return false;
}

void Leader::close_suspicions() {
  if (ruling_) report_.overruled = apply_ruling(*ruling_, report_.findings);
  if (checks_.level != CheckLevel::off || !opinion_.compares()) return;
  add({{"launcher.downgrade_untested", Severity::note,
        text("under --check off, NCCL keeps all its networks, though a narrower {} may be better",
             abbreviate(opinion_.downgrades()))}});
}

}  // namespace gpulaunch
