#include <sys/ioctl.h>

#include <thread>

#include "launcher/backends/listing.hpp"
#include "launcher/base/address.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"
#include "launcher/commands/commands.hpp"
#include "launcher/process/spawn.hpp"
#include "launcher/protocol/handshake.hpp"
#include "launcher/protocol/job_address.hpp"
#include "launcher/protocol/wire.hpp"
#include "launcher/report/event_log.hpp"
#include "launcher/report/status_text.hpp"

namespace gpulaunch {
namespace {

constexpr auto status_time = 10s;
constexpr std::size_t most_rank_rows = 64;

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

Async<> ask_for_jobs(Loop& loop, JobAddress server, bool with_stacks, std::vector<message::JobView>& jobs,
                     std::string& problem) {
  const auto addresses = co_await resolve_host(loop, server.host, Clock::now() + status_time);
  const Credentials credentials{server.token, {.run_id = server.run_id, .with_stacks = with_stacks}};
  const auto connection = co_await dial_server(loop, addresses, server.port, credentials, status_time);
  problem = connection.problem;
  if (!connection.channel) co_return;
  connection.channel->close_at(Clock::now() + status_time);
  const auto body = co_await connection.channel->read_frame();
  problem = body ? "" : "it did not answer";
  if (body) append(jobs, wire::read_status(*body));
}

std::optional<HostPort> endpoint_of(const RendezvousSettings& rendezvous) {
  if (!rendezvous.master_addr) return rendezvous.endpoint;
  return HostPort{*rendezvous.master_addr, rendezvous.master_port.value_or(default_master_port)};
}

bool is_in_slurm_job(const std::string& job, const Environment& env) {
  return value_of(env, "SLURM_JOB_ID") == job && env.contains("SLURM_STEP_ID");
}

// A batch script may set a TMPDIR that the login node knows nothing of. The job's own processes have it.
Environment with_jobs_tmpdir(const std::string& job, Environment env) {
  for (const auto& process : list_directory("/proc")) {
    if (!parse_integer(process) || !read_attribute(text("/proc/{}/comm", process)).starts_with("gl-")) continue;
    const auto variables = split(read_file(text("/proc/{}/environ", process)).value_or(""), '\0');
    if (!has(variables, "SLURM_JOB_ID=" + job)) continue;
    for (const auto& variable : variables) {
      if (variable.starts_with("TMPDIR=")) env["TMPDIR"] = variable.substr(variable.find('=') + 1);
    }
  }
  return env;
}

Async<> look_up_server(Loop& loop, Listing& listing, Listing::Found& found) {
  found = co_await listing.find();
  const auto connection = co_await connect_to(loop, found.addresses, found.port);
  if (connection.channel) found.host = connection.channel->peer_address();
  loop.stop();
}

std::vector<JobAddress> find_listed_server(const BackendSettings& backend, JobAddress job, const Environment& env) {
  // A look-up that we give up on may still post to it.
  static Loop loop(1);
  Reaper reaper(loop);
  Listing listing(loop, reaper, backend, job.run_id, env);
  Listing::Found found;
  start(loop, look_up_server(loop, listing, found));
  loop.run();
  if (!found.problem.empty())
    throw LaunchError(exit_status::job_broken, text("cannot ask {}: {}", listing.name(), found.problem));
  if (found.port == 0) return {};
  job.host = found.host;
  job.port = found.port;
  return {job};
}

std::vector<JobAddress> find_servers(const Settings& settings, const Environment& env) {
  const auto& rendezvous = settings.rendezvous;
  const auto& slurm_job = settings.status.slurm_job;
  if (const auto endpoint = endpoint_of(rendezvous); endpoint && slurm_job.empty()) {
    return {{endpoint->host, endpoint->port.value_or(default_rendezvous_port), rendezvous.token,
             rendezvous.run_id.value_or("")}};
  }
  if (rendezvous.backend && slurm_job.empty())
    return find_listed_server(*rendezvous.backend,
                              {.token = rendezvous.token, .run_id = rendezvous.run_id.value_or(unnamed_job)}, env);
  auto servers = own_job_addresses(is_in_slurm_job(slurm_job, env) ? with_jobs_tmpdir(slurm_job, env) : env);
  std::erase_if(servers, [&](const JobAddress& server) {
    return rendezvous.run_id.value_or(server.run_id) != server.run_id ||
           (!slurm_job.empty() && server.slurm_job != slurm_job);
  });
  // A starter that hosts the server leaves its address too, as does each of its nodes.
  std::set<std::pair<int, std::string>> seen;
  std::erase_if(servers, [&](const JobAddress& job) {
    return !seen.emplace(job.port, job.token.empty() ? job.host : job.token).second;
  });
  return servers;
}

// The job's address and token are on its first node, where only its owner can read them.
[[noreturn]] void ask_in_slurm_job(const Settings& settings, Environment env) {
  const auto& status = settings.status;
  if (!find_on_path("srun", env))
    throw UsageError(text("{} would be a Slurm job, and srun is not on the PATH", status.slurm_job));
  // Those of another allocation would steer srun.
  std::erase_if(env, [](const auto& variable) {
    return variable.first.starts_with("SLURM_") && !variable.first.starts_with("SLURM_CONF") &&
           variable.first != "SLURM_JWT";
  });
  Command srun{{"srun", "--jobid", status.slurm_job, "--overlap", "--nodes=1", "--ntasks=1", "--quiet"}, env};
  if (status.is_live) srun.argv.emplace_back(::isatty(STDOUT_FILENO) != 0 ? "--pty" : "--unbuffered");
  append(srun.argv, {real_path("/proc/self/exe"), "status", status.slurm_job});
  for (const auto& [flag, is_given] :
       {std::pair("--stacks", status.with_stacks), {"--watch", status.is_live}, {"--json", settings.reports.json}}) {
    if (is_given) srun.argv.emplace_back(flag);
  }
  exec(srun);
}

std::vector<message::JobView> ask_servers(const std::vector<JobAddress>& servers, bool with_stacks,
                                          std::string& problem) {
  std::vector<message::JobView> jobs;
  // A look-up that we give up on may still post to it.
  static Loop loop(1);
  loop.restart();
  for (const auto& server : servers) start(loop, ask_for_jobs(loop, server, with_stacks, jobs, problem));
  loop.run();
  return jobs;
}

Json status_json(const std::vector<message::JobView>& jobs) {
  auto all = parse_json(wire::encode(jobs));
  for (std::size_t place = 0; place < jobs.size(); ++place) {
    auto& job = all[place];
    job.erase("payload");
    job.erase("monitored");
    job["findings"] = findings_of(jobs[place]);
    job["observations"] = collect(jobs[place].observations, notice_json);
    if (const auto& stacks = jobs[place].stacks) {
      job["stacks"] = collect(stacks->ranks, [](RankEvidence alike) {
        std::ranges::sort(alike.ranks);
        return Json{{"ranks", alike.ranks}, {"host", alike.host}, {"place", alike.place}, {"stack", alike.stack}};
      });
    }
  }
  return {{"version", 1}, {"jobs", all}};
}

std::string describe_jobs(const std::vector<message::JobView>& jobs, std::size_t most_ranks) {
  return join(collect(jobs, [&](const auto& job) { return describe_status(job, most_ranks); }), "\n");
}

// Over the last one, and cut to the terminal's size. Without a terminal, after it.
std::string frame_of(const std::vector<message::JobView>& jobs) {
  constexpr int lines_beside_ranks = 12;
  winsize size{};
  if (::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) != 0) return describe_jobs(jobs, most_rank_rows) + '\n';
  const int height = size.ws_row > 0 ? size.ws_row : 24;
  const std::size_t width = size.ws_col > 0 ? size.ws_col : 80;
  std::string frame = "\033[H";
  int left = height - 1;
  for (const auto& line : split(describe_jobs(jobs, std::max(height - lines_beside_ranks, 4)), '\n')) {
    left -= static_cast<int>(line.size() / width) + 1;
    if (left >= 0) frame += line + "\033[K\n";
  }
  return frame + "\033[J";
}

// Until the jobs have ended.
void show_live(const Settings& settings, const std::vector<JobAddress>& servers, std::vector<message::JobView> jobs) {
  const auto goes_on = [](const message::JobView& job) { return job.phase != "ended"; };
  Duration asking{};
  while (std::ranges::any_of(jobs, goes_on) &&
         write_all(STDOUT_FILENO, settings.reports.json ? dump_json(status_json(jobs)) + '\n' : frame_of(jobs)) == 0) {
    // A large job's answer keeps its server busy.
    std::this_thread::sleep_for(std::max<Duration>(1s, (settings.status.with_stacks ? 2 : 10) * asking));
    const auto started = Clock::now();
    std::string problem;
    jobs = ask_servers(servers, settings.status.with_stacks, problem);
    asking = Clock::now() - started;
  }
}

}  // namespace

std::string show_status(const Settings& settings, const Environment& env) {
  const auto& slurm_job = settings.status.slurm_job;
  const bool has_endpoint = (endpoint_of(settings.rendezvous) || settings.rendezvous.backend) && slurm_job.empty();
  const auto servers = find_servers(settings, env);
  if (servers.empty() && !slurm_job.empty() && !is_in_slurm_job(slurm_job, env)) ask_in_slurm_job(settings, env);
  std::string problem;
  const auto jobs = ask_servers(servers, settings.status.with_stacks, problem);
  if (has_endpoint && !problem.empty())
    throw LaunchError(exit_status::job_broken,
                      text("cannot ask {}: {}", host_and_port(servers.front().host, servers.front().port), problem));
  if (settings.status.is_live && !jobs.empty()) {
    show_live(settings, servers, jobs);
    return settings.reports.json ? "" : "The job has ended, or its server no longer answers\n";
  }
  if (settings.reports.json) return dump_json(status_json(jobs), 2) + '\n';
  if (!jobs.empty()) return describe_jobs(jobs, most_rank_rows);
  if (has_endpoint) return "No job is there\n";
  if (!slurm_job.empty())
    return text("Slurm job {} has no gpulaunch server on {}. If it is elsewhere, give --rdzv-endpoint\n", slurm_job,
                host_name());
  return text("No job of yours has its server on this machine. For another, give --rdzv-endpoint{}\n",
              find_on_path("srun", env) ? ". For a Slurm job: gpulaunch status JOBID" : "");
}

}  // namespace gpulaunch
