#include <sys/stat.h>

#include "launcher/base/address.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/rendezvous/dial.hpp"
#include "launcher/rendezvous/wire.hpp"
#include "launcher/report/text_report.hpp"
#include "launcher/tools/tools.hpp"
#include "launcher/watch/job_card.hpp"

namespace gpulaunch {
namespace {

constexpr auto status_time = 10s;

std::vector<JobCard> own_job_cards(const Environment& env) {
  std::vector<JobCard> cards;
  for (const fs::path parent : std::set{value_of(env, "TMPDIR"), std::string("/tmp"), std::string("/dev/shm")}) {
    for (const auto& name : parent.empty() ? Strings() : list_directory(parent)) {
      struct stat directory{};
      if (!name.starts_with(scratch_prefix) || ::lstat((parent / name).c_str(), &directory) != 0 ||
          directory.st_uid != ::geteuid())
        continue;
      if (const auto card = read_file(parent / name / job_card_name)) cards.push_back(parse_json(*card).get<JobCard>());
    }
    // A job uses the first of these that it can write.
    if (!cards.empty() && parent == value_of(env, "TMPDIR")) break;
  }
  return cards;
}

Async<> ask_for_jobs(Loop& loop, JobCard card, std::vector<message::JobView>& jobs, std::string& problem) {
  const auto addresses = co_await resolve_host(loop, card.host, Clock::now() + status_time);
  const Caller caller{card.token, {card.run_id}};
  const auto connection = co_await dial_server(loop, addresses, card.port, caller, status_time);
  problem = connection.problem;
  if (!connection.channel) co_return;
  connection.channel->close_at(Clock::now() + status_time);
  const auto body = co_await connection.channel->read_frame();
  problem = body ? "" : "it did not answer";
  if (body) append(jobs, wire::read_status(*body));
}

Findings findings_of(const message::JobView& job) {
  return job.payload.empty() ? Findings() : parse_json(job.payload).get<CheckReport>().findings;
}

std::string describe_view(const message::JobView& job) {
  Strings lines{text("Job {}: {}{}", job.id, job.phase,
                     job.attempt < 0 ? "" : text(", attempt {}, {}", job.attempt, counted(job.restarts, "restart")))};
  LaunchOutcome outcome;
  outcome.place = message::Assigned{.nodes = static_cast<int>(job.nodes.size())};
  append(lines, collect(describe_findings(findings_of(job), outcome), &ReportLine::words));
  if (job.last_failure) lines.push_back("Last failure: " + describe_failure(*job.last_failure).front());
  Rows rows{{"Node", "Host", "Ranks", "State"}};
  for (const auto& node : job.nodes) {
    const int first = node.first_rank.value_or(0);
    const auto ranks = node.workers == 1 ? text("{}", first) : text("{}-{}", first, first + node.workers - 1);
    rows.push_back(
        {node.node_rank ? std::to_string(*node.node_rank) : "", node.host, node.first_rank ? ranks : "", node.state});
  }
  return join(collect(lines, printable), "\n") + '\n' + table_of(rows);
}

}  // namespace

std::string show_status(const Settings& settings, const Environment& env) {
  const auto& rendezvous = settings.rendezvous;
  const auto endpoint = rendezvous.master_addr
                            ? HostPort{*rendezvous.master_addr, rendezvous.master_port.value_or(default_master_port)}
                            : rendezvous.endpoint;
  const auto cards = endpoint ? std::vector{JobCard{endpoint->host, endpoint->port.value_or(default_rendezvous_port),
                                                    rendezvous.token, rendezvous.run_id.value_or("")}}
                              : own_job_cards(env);
  std::vector<message::JobView> jobs;
  std::string problem;
  Loop loop(1);
  for (const auto& card : cards) {
    if (rendezvous.run_id.value_or(card.run_id) == card.run_id) start(loop, ask_for_jobs(loop, card, jobs, problem));
  }
  loop.run();
  if (endpoint && !problem.empty())
    throw LaunchError(exit_status::job_broken,
                      text("cannot ask {}: {}", host_and_port(cards.front().host, cards.front().port), problem));
  if (settings.json) {
    auto all = parse_json(wire::encode(jobs));
    for (std::size_t place = 0; place < jobs.size(); ++place) {
      all[place].erase("payload");
      all[place]["findings"] = findings_of(jobs[place]);
    }
    return dump_json({{"version", 1}, {"jobs", all}}, 2) + '\n';
  }
  if (jobs.empty())
    return endpoint ? "No job is there\n"
                    : "No job of yours has its server on this machine. For another, give --rdzv-endpoint\n";
  return join(collect(jobs, describe_view), "\n");
}

}  // namespace gpulaunch
