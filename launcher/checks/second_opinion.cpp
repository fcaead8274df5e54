#include "launcher/checks/second_opinion.hpp"

#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

constexpr double clearly_faster = 1.5;

std::string describe_pass(const Opinion& opinion) {
  if (opinion.bus_gigabytes_per_second == 0) return opinion.stack + " works";
  return text("{} passes a checked all-reduce{}, at {:.3g} GB/s", opinion.stack,
              opinion.transport.empty() ? "" : " via " + opinion.transport, opinion.bus_gigabytes_per_second);
}

std::string describe_loss(const Opinion& opinion) {
  if (opinion.passed()) return text("reaches only {:.3g} GB/s", opinion.bus_gigabytes_per_second);
  return text("{} ({})", opinion.result == OpinionResult::hung ? "hangs" : "fails", opinion.problem);
}

}  // namespace

bool SecondOpinion::can_try(Setup setup) const {
  // Without our variables, NCCL could pass over TCP.
  if (setup == Setup::users) return terms_.differences.from_users && !terms_.require_rdma;
  return setup == Setup::ours || !terms_.differences.downgrades.empty();
}

OpinionRequest SecondOpinion::request(Setup setup) const {
  const double timeout = terms_.timeout;
  // No refusal hangs on these, so they need not outlast the slowest healthy start.
  if (seconds_to_pass_ || terms_.script_steers_nccl) {
    const double seconds = std::max(timeout, 3 * seconds_to_pass_.value_or(0));
    return {setup, {seconds, timeout, 10 * seconds}};
  }
  // The run that stands for torchrun's gets torch's own ten minutes, by default.
  const bool is_torchruns = setup == (can_try(Setup::users) ? Setup::users : Setup::ours);
  return {setup, {(is_torchruns ? 10 : 4) * timeout, 2 * timeout, 20 * timeout}};
}

void SecondOpinion::hear(Setup setup, Opinion opinion, double seconds) {
  if (opinion.passed() && !seconds_to_pass_) seconds_to_pass_ = seconds;
  heard_[setup] = std::move(opinion);
}

std::variant<OpinionRequest, Ruling> SecondOpinion::next() const {
  const auto is_due = [&](Setup setup) { return can_try(setup) && !heard_.contains(setup); };
  if (compares() && is_due(Setup::downgraded)) return request(Setup::downgraded);
  for (const auto setup : {Setup::ours, Setup::users}) {
    if (is_due(setup)) return request(setup);
    if (!can_try(setup)) continue;
    const auto& opinion = heard_.at(setup);
    if (opinion.result == OpinionResult::unavailable)
      return Ruling{Ruling::Kind::untestable, setup, "the job's own stack could not be asked: " + opinion.problem};
    if (!opinion.passed()) continue;
    const bool loses = heard_.contains(Setup::downgraded) && is_better_without(heard_.at(Setup::downgraded), opinion);
    return rule_for(loses ? Setup::downgraded : setup);
  }
  // What such a script sets may be just what the wider network lacked.
  if (terms_.script_steers_nccl) return rule_on_failure();
  if (is_due(Setup::downgraded)) return request(Setup::downgraded);
  return passes(Setup::downgraded) ? rule_for(Setup::downgraded) : rule_on_failure();
}

Ruling SecondOpinion::rule_for(Setup setup) const {
  auto why = describe_pass(heard_.at(setup));
  const auto downgrades = abbreviate(terms_.differences.downgrades);
  if (setup == Setup::downgraded) {
    why += text(" with gpulaunch's {}, and otherwise {}", downgrades,
                describe_loss(heard_.at(passes(Setup::users) ? Setup::users : Setup::ours)));
  } else if (setup == Setup::users) {
    why += text(" under your variables alone, so the workers get none of gpulaunch's, under which it {}",
                describe_loss(heard_.at(Setup::ours)));
  } else if (compares()) {
    why += text(", so {} takes no network from NCCL", downgrades);
  }
  return {Ruling::Kind::passed, setup, why};
}

Ruling SecondOpinion::rule_on_failure() const {
  const auto last = can_try(Setup::users) ? Setup::users : Setup::ours;
  for (const auto setup : {last, Setup::ours}) {
    if (!terms_.script_steers_nccl || !heard_.at(setup).gpus_work) continue;
    return {Ruling::Kind::untestable, setup,
            text("the script sets NCCL's variables or asks for Gloo, which no check can repeat{}",
                 setup == Setup::users ? "; the workers get your variables alone" : "")};
  }
  return {Ruling::Kind::failed, Setup::ours,
          text("{} {}{}", heard_.at(last).stack, describe_loss(heard_.at(last)),
               last == Setup::users ? ", under your variables alone too" : "")};
}

Opinion combine(const std::vector<Opinion>& nodes) {
  auto opinion = std::ranges::min(nodes, {}, &Opinion::result);
  // Nodes were stopped, and none says why.
  if (opinion.result == OpinionResult::abandoned) opinion.result = OpinionResult::unavailable;
  opinion.gpus_work = std::ranges::all_of(nodes, &Opinion::gpus_work);
  for (const auto& node : nodes) {
    // The rank that arrives last waits for nobody, so its time is the collective's own.
    opinion.bus_gigabytes_per_second = std::max(opinion.bus_gigabytes_per_second, node.bus_gigabytes_per_second);
    if (opinion.stack.empty()) opinion.stack = node.stack;
  }
  return opinion;
}

bool is_better_without(const Opinion& without, const Opinion& with) {
  if (!without.passed() || with.result == OpinionResult::unavailable) return false;
  return !with.passed() || without.bus_gigabytes_per_second > clearly_faster * with.bus_gigabytes_per_second;
}

std::optional<Finding> apply_ruling(const Ruling& ruling, Findings& findings) {
  std::vector<Finding*> overruled;
  for (auto& finding : findings) {
    if (!finding.is_suspicion() || finding.severity > Severity::warning) continue;
    const bool explains_downgrade = ruling.setup == Setup::downgraded && finding.severity == Severity::warning;
    if (ruling.kind == Ruling::Kind::failed || explains_downgrade) {
      finding.certainty = Certainty::proof;
    } else {
      overruled.push_back(&finding);
    }
  }
  if (overruled.empty() && ruling.setup == Setup::users)
    findings.push_back({"launcher.variables_dropped", Severity::warning, ruling.why});
  if (overruled.empty()) return std::nullopt;
  auto& worst = *std::ranges::min(overruled, {}, &Finding::severity);
  for (auto* finding : overruled) finding->severity = finding == &worst ? Severity::warning : Severity::note;
  auto original = worst;
  worst.message = text("the job starts, since {}. A probe {}: {}", ruling.why,
                       ruling.setup == Setup::ours ? "disagreed" : "had found", worst.message);
  // An all-reduce refutes a failed collective, but a library that it did not use may still be broken.
  if (worst.id.starts_with("health.")) worst.fix.clear();
  return original;
}

}  // namespace gpulaunch
