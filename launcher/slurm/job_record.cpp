#include "launcher/slurm/job_record.hpp"

#include <set>

#include "launcher/base/address.hpp"
#include "launcher/base/durations.hpp"
#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

// Until a job's tasks are gone, its state is COMPLETING however it ended. A pre-emption that ends it sets both times
// at once, and scancel within the grace time sets only the end.
bool is_preempted(const SlurmJob& job) {
  return job.preempted_at && (job.state == "RUNNING" || job.ends_at <= *job.preempted_at + 1);
}

}  // namespace

std::string field_in(const std::string& line, const std::string& name) {
  for (const auto& word : split_list(line, ' ')) {
    if (word.starts_with(name + '=')) return word.substr(name.size() + 1);
  }
  return "";
}

std::int64_t slurm_restarts(const Environment& env) {
  return parse_integer(value_of(env, "SLURM_RESTART_COUNT")).value_or(0);
}

std::optional<SlurmJob> read_slurm_job(const Strings& lines, const std::string& id) {
  for (const auto& line : lines) {
    const auto field = [&](const char* name) { return replace_all(field_in(line, name), "(null)", ""); };
    // The id of a job array also stands for its other jobs.
    if (field("JobId") != id) continue;
    auto whole = field("HetJobId").empty() ? id : field("HetJobId");
    if (!field("ArrayTaskId").empty()) whole = text("{}_{}", field("ArrayJobId"), field("ArrayTaskId"));
    return SlurmJob{.id = whole,
                    .state = field("JobState"),
                    .reason = field("Reason"),
                    .partition = field("Partition"),
                    .excluded = field("ExcNodeList"),
                    .names_its_nodes = !field("ReqNodeList").empty() || !field("HetJobId").empty(),
                    .is_batch = field("BatchFlag") != "0",
                    .may_requeue = field("Requeue") != "0",
                    .restarts = parse_integer(field("Restarts")).value_or(0),
                    .nodes = parse_integer(field("NumNodes").substr(0, field("NumNodes").find('-'))).value_or(0),
                    .limit_seconds = parse_duration(field("TimeLimit")),
                    .run_seconds = parse_duration(field("RunTime")).value_or(0),
                    .preempted_at = parse_number(field("PreemptTime")),
                    .ends_at = parse_number(field("EndTime"))};
  }
  return std::nullopt;
}

RequeueRuling rule_on_requeue(Setback setback, const SlurmJob& job, std::int64_t restarts, int most_requeues) {
  if (job.restarts > restarts) return {false, "Slurm has requeued the job itself"};
  std::string why;
  if (is_preempted(job)) {
    why = "it was pre-empted";
  } else if (job.state != "RUNNING") {
    if (job.reason != "TimeLimit") return {};
    why = "it ran into its time limit";
  } else if (setback == Setback::signal) {
    return {};
  } else {
    why = setback == Setback::planned_stop ? "it stopped for its time limit" : "its hardware failed";
  }
  if (!job.is_batch) return {false, "the job is not requeued: Slurm does that only for a job from sbatch"};
  if (!job.may_requeue) return {false, "the job is not requeued: Slurm does not allow it. Give sbatch --requeue"};
  if (restarts >= most_requeues)
    return {false, text("the job is not requeued: the requeues ran out (--requeue {})", most_requeues)};
  return {true, text("requeuing Slurm job {} ({} of {}), since {}", job.id, restarts + 1, most_requeues, why)};
}

Strings slurm_names_of(const Strings& hosts, const Strings& node_lines) {
  std::map<std::string, Strings> nodes_known_as;
  for (const auto& line : node_lines) {
    const auto words = split_list(line, ' ');
    for (const auto& word : words) nodes_known_as[short_host_name(word)].push_back(words.front());
  }
  Strings names;
  for (const auto& host : hosts) {
    for (const auto& name : nodes_known_as[short_host_name(host)]) add_once(names, name);
  }
  return names;
}

Strings choose_exclusions(const SlurmJob& job, const Strings& hosts, const Strings& excluded,
                          const Strings& node_lines) {
  if (job.names_its_nodes) return {};
  std::set<std::string> left;
  for (const auto& line : node_lines) left.insert(line.substr(0, line.find(' ')));
  for (const auto& name : excluded) left.erase(name);
  Strings chosen;
  for (const auto& name : slurm_names_of(hosts, node_lines)) {
    if (std::ssize(left) > job.nodes && left.erase(name) > 0) chosen.push_back(name);
  }
  return chosen;
}

}  // namespace gpulaunch
