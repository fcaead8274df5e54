#include "launcher/report/status_text.hpp"

#include "launcher/base/ranges.hpp"
#include "launcher/diagnosis/ranks.hpp"
#include "launcher/report/rank_table.hpp"
#include "launcher/report/text_report.hpp"

namespace gpulaunch {
namespace {

Strings describe_watch(const message::JobView& job) {
  Strings lines;
  for (const auto& notice : job.observations) lines.push_back((notice.is_warning ? "warning: " : "") + notice.words);
  if (!job.ranks.empty()) lines.push_back("Watched through " + describe_sources(job.ranks));
  std::map<std::string, Strings> hosts_by_reason;
  for (const auto& node : job.nodes) hosts_by_reason[node.why_no_profiler].push_back(node.host);
  hosts_by_reason.erase("");
  for (const auto& [reason, hosts] : hosts_by_reason) {
    lines.push_back(text("The NCCL profiler times nothing{}: {}",
                         hosts.size() == job.nodes.size() ? "" : " on " + abbreviate(hosts, 4), reason));
  }
  return lines;
}

// The rarest first.
Strings describe_stacks(JobEvidence stacks) {
  std::ranges::sort(stacks.ranks, {},
                    [](const RankEvidence& alike) { return std::pair(alike.ranks.size(), alike.ranks); });
  Strings lines;
  for (const auto& alike : stacks.ranks) {
    lines.push_back(name_with_host(alike.ranks, alike.host) + ':');
    append(lines, split(alike.stack.empty() ? "  it has ended" : alike.stack, '\n'));
  }
  if (!stacks.silent_hosts.empty()) lines.push_back(abbreviate(stacks.silent_hosts) + " did not answer");
  return lines;
}

Rows node_rows(const message::JobView& job) {
  Rows rows{{"Node", "Host", "Ranks", "State"}};
  for (const auto& node : job.nodes) {
    const int first = node.first_rank.value_or(0);
    const auto ranks = node.workers == 1 ? text("{}", first) : text("{}-{}", first, first + node.workers - 1);
    rows.push_back(
        {node.node_rank ? std::to_string(*node.node_rank) : "", node.host, node.first_rank ? ranks : "", node.state});
  }
  return rows;
}

std::string as_text(const Strings& lines) { return join(collect(lines, printable), "\n") + '\n'; }

}  // namespace

Findings findings_of(const message::JobView& job) {
  auto findings = job.payload.empty() ? Findings() : parse_json(job.payload).get<CheckReport>().findings;
  append(findings, job.monitored);
  return findings;
}

std::string describe_status(const message::JobView& job, std::size_t most_ranks) {
  Strings lines{text("Job {}: {}{}", job.id, job.phase,
                     job.attempt < 0 ? "" : text(", attempt {}, {}", job.attempt, counted(job.restarts, "restart")))};
  LaunchState state;
  state.place = message::Assigned{.nodes = static_cast<int>(job.nodes.size())};
  append(lines, collect(describe_findings(findings_of(job), state), &ReportLine::words));
  if (job.last_failure) lines.push_back("Last failure: " + describe_failure(*job.last_failure).front());
  append(lines, describe_watch(job));
  if (job.stacks) return as_text(lines) + as_text(describe_stacks(*job.stacks));
  if (job.ranks.size() > most_ranks)
    lines.push_back(text("The {} of {} ranks that stand out most (--json has all):", most_ranks, job.ranks.size()));
  return as_text(lines) + table_of(rank_rows(job.ranks, most_ranks)) + (job.ranks.empty() ? "" : "\n") +
         table_of(node_rows(job));
}

}  // namespace gpulaunch
