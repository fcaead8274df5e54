// Flags, variables and TOML as one checked value.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/cli/arguments.hpp"
#include "launcher/cli/config.hpp"
#include "launcher/cli/values.hpp"
#include "launcher/model/planned_stop.hpp"
#include "launcher/model/settings.hpp"

namespace gpulaunch {

// Commands that are no node of a job.
enum class Tool { none, topo, snapshot, server, status, bad_hosts };
GPULAUNCH_JSON_ENUM(Tool, "", "topo", "snapshot", "server", "status", "bad-hosts")

struct StatusSettings {
  std::string slurm_job;
  bool with_stacks = false;
  bool is_live = false;
};

struct Settings {
  Mode mode = Mode::run;
  Tool tool = Tool::none;
  RendezvousSettings rendezvous;
  WorkerSettings workers;
  OutputSettings output;
  CheckSettings checks;
  ReportSettings reports;
  StatusSettings status;
  StopPlan stop;
  int most_requeues = 0;
  std::string bad_hosts_file;  // empty for none
  std::optional<Given> hosts;
  std::optional<Given> host_file;
  std::optional<Given> token_file;
  std::optional<Given> topology;
  std::optional<Given> topology_file;
  std::optional<HostPort> metrics;
  std::string site_dir = "/etc/gpulaunch";
  std::string sysroot;
  std::string snapshot_dir;
  Strings own_words;  // those before the entrypoint
  Strings warnings;   // about settings that were understood, and cannot be honoured
};

// `arguments` already holds the variables. Throws UsageError.
Settings make_settings(Arguments arguments, Configuration configuration, const Environment& env);
JobInfo job_info(const Settings& settings);

}  // namespace gpulaunch
