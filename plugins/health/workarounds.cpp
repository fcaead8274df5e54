#include "plugins/health/workarounds.hpp"

#include "launcher/sdk/values.hpp"

namespace gpulaunch::health {
namespace {

constexpr const char* label_start = "NCCL with ";

bool some_host_has_several_gpus(const std::vector<NodeInfo>& nodes) {
  std::map<std::string, std::size_t> gpus;
  return std::ranges::any_of(
      nodes, [&](const NodeInfo& node) { return (gpus[facts_of(node).nccl_host] += facts_of(node).gpus.size()) > 1; });
}

// Each try at a hang is a long wait, so that gets only the likeliest.
Strings workarounds_for(const Findings& findings) {
  if (find_by(findings, &Finding::id, "health.collective_failed") != nullptr)
    return {"NCCL_NVLS_ENABLE=0", "NCCL_P2P_DISABLE=1"};
  const auto* hang = find_by(findings, &Finding::id, "health.collective_hung");
  return hang != nullptr && hang->node.empty() ? Strings{"NCCL_P2P_DISABLE=1"} : Strings();
}

}  // namespace

bool is_workaround(const PluginRound& round) { return round.label.starts_with(label_start); }

DecideReply try_workarounds(const DecideRequest& request, Rounds rounds, DecideReply verdict) {
  const auto settings = workarounds_for(verdict.findings);
  if (settings.empty() || request.inventory.script.steers_nccl() || !some_host_has_several_gpus(request.nodes))
    return verdict;
  if (!rounds.empty() && read_collective(request, rounds.back().groups.front(), 0).outcome() == PairOutcome::works) {
    for (auto& finding : verdict.findings) {
      if (finding.id == "health.collective_failed" || finding.id == "health.collective_hung")
        finding.fix =
            text("the check passes with {}, so export that. Otherwise, {}", settings[rounds.size() - 1], finding.fix);
    }
    return verdict;
  }
  if (rounds.size() == settings.size()) return verdict;
  DecideReply reply;
  reply.round = collective_round(request, whole_job(request), Scope::part);
  reply.round->label = label_start + settings[rounds.size()];
  for (auto& task : reply.round->groups.front().tasks) task["first"]["setting"] = settings[rounds.size()];
  return reply;
}

}  // namespace gpulaunch::health
