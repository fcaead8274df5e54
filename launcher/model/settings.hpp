// What the user asked for, in parts. Each layer is given the parts that it needs.
#pragma once

#include <map>
#include <set>
#include "launcher/base/address.hpp"
#include "launcher/base/log.hpp"
#include "launcher/model/finding.hpp"

namespace gpulaunch {

inline constexpr int max_nodes_in_job = 65536;
inline constexpr int max_workers_on_node = 4096;
inline constexpr int default_master_port = 29500;
inline constexpr int default_rendezvous_port = 29400;
inline constexpr const char* cut_off_command_hint =
    "A space or a carriage return after a backslash makes such an argument, and cuts off the rest of the command";
inline constexpr const char* token_variable = "GPULAUNCH_TOKEN";
// Of a token that gpulaunch made, and that the user therefore cannot give to a scraper.
inline constexpr const char* made_token_prefix = "made-";

struct NodeCount {
  int min = 1;
  int max = 1;
  bool operator==(const NodeCount&) const = default;
};

struct HostPort {
  std::string host;
  std::optional<int> port;
};

// The user's etcd or file, in which the nodes look up the server.
struct BackendSettings {
  std::string file;  // empty for etcd
  HostPort etcd;
  std::string key_prefix;
  bool uses_tls = false;
  std::string ca_file;
  std::string certificate_file;
  std::string key_file;
  std::string python;  // which speaks TLS for us; filled in on the node
};

struct RendezvousSettings {
  NodeCount nodes;
  bool has_count = false;
  bool get_nodes = false;  // --nodes, and not --nnodes
  bool local = false;
  bool standalone = false;
  bool c10d = false;
  bool reachable = false;
  std::optional<HostPort> endpoint;
  std::optional<BackendSettings> backend;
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
  std::string token;  // filled in by whoever may read that file
  bool follows_topology = true;
  int segment = 1;

  [[nodiscard]] bool has_address() const { return endpoint || master_addr || backend; }
};

enum class Launch { script, module, run_path, program };
enum class WorkersPer { number, gpu_if_any, gpu, cpu, gpu_or_cpu };
enum class NumaBinding { node, socket, exclusive, core_complex };
GPULAUNCH_JSON_ENUM(NumaBinding, "node", "socket", "exclusive", "core-complex")

enum class WatchLevel { off, on, full };
GPULAUNCH_JSON_ENUM(WatchLevel, "off", "on", "full")

struct WorkerSettings {
  Strings entrypoint;
  Launch launch = Launch::script;
  std::string python;  // when the command names one
  // The modules that --preload lists. Empty for those that the script's text allows; nothing for no preloading.
  std::optional<Strings> preload;
  bool exec = false;
  bool tells_launcher_its_place = false;  // the entrypoint is another launcher, whose flags we complete
  WorkersPer per = WorkersPer::number;
  int count = 1;
  bool count_is_given = false;
  std::string role = "default";
  std::optional<NumaBinding> numa_binding;
  bool virtual_local_rank = false;
  std::string signals_text = "SIGTERM,SIGINT,SIGHUP,SIGQUIT";
  std::vector<int> stop_signals;
  double grace_seconds = 30;
  WatchLevel watch = WatchLevel::on;
  bool serves_timers = false;
};

// Which of a worker's streams a flag selects: 1 is stdout, 2 is stderr.
struct StreamChoice {
  int for_all = 0;
  std::map<int, int> by_local_rank;
  [[nodiscard]] int of(int local_rank) const {
    return by_local_rank.contains(local_rank) ? by_local_rank.at(local_rank) : for_all;
  }
  [[nodiscard]] bool selects_none() const { return for_all == 0 && by_local_rank.empty(); }
};

struct OutputSettings {
  std::string log_dir;
  StreamChoice redirects;
  StreamChoice tee;
  std::optional<std::string> prefix_template;
  std::set<int> local_ranks;  // on the console; empty for all
  std::set<int> ranks;
  Strings stdout_filters;
  Strings stderr_filters;
};

enum class Mode { run, doctor, env };
GPULAUNCH_JSON_ENUM(Mode, "run", "doctor", "env")

enum class CheckLevel { off, quick, full };
GPULAUNCH_JSON_ENUM(CheckLevel, "off", "quick", "full")

// A plugin as the configuration names it.
struct PluginSpec {
  std::string name;
  Strings command;  // empty for a built-in one
  Json settings = Json::object();
  std::optional<double> timeout;
  bool required = false;  // its own breakage stops the launch
};

struct CheckSettings {
  CheckLevel level = CheckLevel::quick;
  FindingPolicy policy;
  double timeout_seconds = 60;
  bool repair = true;
  bool require_rdma = false;
  bool nccl = true;
  std::string platform;
  std::vector<PluginSpec> plugins;
};

struct ReportSettings {
  std::string report_file;
  std::string html_file;
  std::string events_file;
  bool json = false;
  log::Verbosity verbosity = log::Verbosity::normal;
};

// The part that plugins see.
struct JobInfo {
  Mode command = Mode::run;
  CheckLevel check = CheckLevel::quick;
  bool repair = true;
  bool python = true;           // the entrypoint runs under inventory.python
  bool asked_for_gpus = false;  // --nproc-per-node gpu
  bool require_rdma = false;
  std::string platform;  // --platform; empty to recognise it
  std::string site_dir;
  std::string sysroot;
  bool nccl = true;        // false under --no-nccl
  bool reachable = false;  // by other jobs, so it is not held to loopback
  bool restart = false;    // an attempt has run, and the checks are running again
  WatchLevel watch = WatchLevel::off;
  int workers_on_machine = 0;  // once the GPUs are known
};
GPULAUNCH_JSON(JobInfo, command, check, repair, python, asked_for_gpus, require_rdma, platform, site_dir, sysroot, nccl,
               reachable, restart, watch, workers_on_machine)

// What a node needs to look at itself and to run its plugins.
struct NodeSettings {
  JobInfo job;
  WorkerSettings workers;
  CheckSettings checks;
};

}  // namespace gpulaunch
