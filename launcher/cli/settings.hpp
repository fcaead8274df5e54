// Flags, variables and TOML as one checked value.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/base/address.hpp"
#include "launcher/cli/arguments.hpp"
#include "launcher/cli/config.hpp"
#include "launcher/cli/values.hpp"
#include "launcher/report/log.hpp"

namespace gpulaunch {

inline constexpr int default_master_port = 29500;
inline constexpr int default_rendezvous_port = 29400;
inline constexpr const char* token_variable = "GPULAUNCH_TOKEN";

struct RendezvousSettings {
  NodeCount nodes;
  bool has_count = false;
  bool get_nodes = false;  // --nodes, and not --nnodes
  bool local = false;
  bool standalone = false;
  bool c10d = false;
  std::optional<HostPort> endpoint;
  std::optional<std::string> master_addr;
  std::optional<int> master_port;
  std::optional<int> node_rank;
  std::optional<std::string> run_id;
  std::optional<bool> is_host;
  std::string local_addr;
  double join_seconds = 900;
  double last_call_seconds = 30;
  std::optional<int> max_restarts;
  int spares = 0;
  std::optional<double> node_timeout;
  double hang_seconds = 0;
  std::vector<Subnet> store_clients;
  std::optional<Given> hosts;
  std::optional<Given> host_file;
  std::optional<Given> token_file;
  std::string token;  // filled in by whoever may read that file
};

enum class Launch { script, module, run_path, program };
enum class WorkersPer { number, gpu_if_any, gpu, cpu, gpu_or_cpu };
enum class NumaBinding { node, socket, exclusive, core_complex };
GPULAUNCH_JSON_ENUM(NumaBinding, "node", "socket", "exclusive", "core-complex")

struct WorkerSettings {
  Strings entrypoint;
  Launch launch = Launch::script;
  std::string python;  // when the command names one
  Strings preload;
  bool exec = false;
  WorkersPer per = WorkersPer::number;
  int count = 1;
  bool count_is_given = false;
  std::string role = "default";
  std::optional<NumaBinding> numa_binding;
  bool virtual_local_rank = false;
  std::string signals_text = "SIGTERM,SIGINT,SIGHUP,SIGQUIT";
  std::vector<int> stop_signals;
  double grace_seconds = 30;
};

struct OutputSettings {
  std::string log_dir;
  StreamChoice redirects;
  StreamChoice tee;
  std::string prefix_template = "[${role_name}${local_rank}]:";
  std::set<int> local_ranks;  // on the console; empty for all
  std::set<int> ranks;
  Strings stdout_filters;
  Strings stderr_filters;
};

struct CheckSettings {
  CheckLevel level = CheckLevel::quick;
  FindingPolicy policy;
  double timeout_seconds = 60;
  bool repair = true;
  bool require_rdma = false;
  std::string platform;
  std::vector<PluginSpec> plugins;
};

// Commands that are no node of a job.
enum class Tool { none, topo, snapshot, server, status };
GPULAUNCH_JSON_ENUM(Tool, "", "topo", "snapshot", "server", "status")

struct Settings {
  Mode mode = Mode::run;
  Tool tool = Tool::none;
  RendezvousSettings rendezvous;
  WorkerSettings workers;
  OutputSettings output;
  CheckSettings checks;
  std::string report_file;
  std::string html_file;
  std::string events_file;
  std::optional<HostPort> metrics;
  std::string site_dir = "/etc/gpulaunch";
  std::string sysroot;
  std::string snapshot_dir;
  bool json = false;
  log::Verbosity verbosity = log::Verbosity::normal;
  Strings warnings;  // about settings that were understood, and cannot be honoured
};

// `arguments` already holds the variables. Throws UsageError.
Settings make_settings(Arguments arguments, Configuration configuration, const Environment& env);
// The part that plugins see.
JobInfo job_info(const Settings& settings);

}  // namespace gpulaunch
