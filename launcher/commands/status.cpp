#include <sys/stat.h>

#include "launcher/base/address.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/commands/commands.hpp"
#include "launcher/protocol/handshake.hpp"
#include "launcher/protocol/job_address.hpp"
#include "launcher/protocol/wire.hpp"
#include "launcher/report/text_report.hpp"

namespace gpulaunch {
namespace {

constexpr auto status_time = 10s;

// Nothing for a file that is damaged or half written.
std::optional<JobAddress> read_job_address(const fs::path& file) {
  try {
    return parse_json(read_file(file).value()).get<JobAddress>();
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

std::vector<JobAddress> own_job_addresses(const Environment& env) {
  std::vector<JobAddress> addresses;
  for (const auto& parent : temporary_parents(env)) {
    for (const auto& name : list_directory(parent)) {
      if (!name.starts_with(scratch_prefix) || !is_own_directory(parent / name)) continue;
      if (auto address = read_job_address(parent / name / job_address_file)) addresses.push_back(std::move(*address));
    }
    // A job uses the first of these that it can write.
    if (!addresses.empty()) break;
  }
  return addresses;
}

Async<> ask_for_jobs(Loop& loop, JobAddress server, std::vector<message::JobView>& jobs, std::string& problem) {
  const auto addresses = co_await resolve_host(loop, server.host, Clock::now() + status_time);
  const Credentials credentials{server.token, {server.run_id}};
  const auto connection = co_await dial_server(loop, addresses, server.port, credentials, status_time);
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
  LaunchState state;
  state.place = message::Assigned{.nodes = static_cast<int>(job.nodes.size())};
  append(lines, collect(describe_findings(findings_of(job), state), &ReportLine::words));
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
  const auto servers = endpoint
                           ? std::vector{JobAddress{endpoint->host, endpoint->port.value_or(default_rendezvous_port),
                                                    rendezvous.token, rendezvous.run_id.value_or("")}}
                           : own_job_addresses(env);
  std::vector<message::JobView> jobs;
  std::string problem;
  // A look-up that we give up on may still post to it.
  static Loop loop(1);
  for (const auto& server : servers) {
    if (rendezvous.run_id.value_or(server.run_id) == server.run_id)
      start(loop, ask_for_jobs(loop, server, jobs, problem));
  }
  loop.run();
  if (endpoint && !problem.empty())
    throw LaunchError(exit_status::job_broken,
                      text("cannot ask {}: {}", host_and_port(servers.front().host, servers.front().port), problem));
  if (settings.reports.json) {
    auto all = parse_json(wire::encode(jobs));
    for (std::size_t place = 0; place < jobs.size(); ++place) {
      all[place].erase("payload");
      all[place]["findings"] = findings_of(jobs[place]);
    }
    return dump_json({{"version", 1}, {"jobs", all}}, 2) + '\n';
  }
  if (jobs.empty() && endpoint) return "No job is there\n";
  if (jobs.empty()) {
    return text("No job of yours has its server on this machine. For another, give --rdzv-endpoint{}\n",
                find_on_path("srun", env) ? ". For a Slurm job: " + slurm_status_command("ID") : "");
  }
  return join(collect(jobs, describe_view), "\n");
}

}  // namespace gpulaunch
