#include "launcher/cli/options.hpp"

#include <array>

#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

using enum Option::Kind;
using enum OptionGroup;

constexpr auto option_table = std::to_array<Option>({
    {"nodes", ours, job, "N|MIN:MAX", "Get this many nodes: from an endpoint, Slurm, Kubernetes or ssh, or else here"},
    {"hosts", ours, job, "A,B[1-4],...", "Start the nodes on these hosts, over ssh"},
    {"hostfile", ours, job, "FILE", "The same, from an MPI or DeepSpeed host file"},
    {"local", ours, job, "", "Run all of --nodes on this machine, even under a scheduler"},
    {"nnodes", torchrun, job, "N|MIN:MAX", "The job's size, when this process is one of its nodes (1)"},
    {"nproc-per-node", torchrun, job, "N|gpu|cpu|auto", "Workers on this node (1; with --nodes, one for each GPU)"},
    {"node-rank", torchrun, job, "N", "This node's place in the job"},
    {"master-addr", torchrun, job, "HOST", "The address of node rank 0 (127.0.0.1)"},
    {"master-port", torchrun, job, "PORT", "Its port (29500)"},
    {"rdzv-endpoint", torchrun, job, "HOST[:PORT]", "Where the nodes meet, in place of the two above (port 29400)"},
    {"rdzv-backend", torchrun, job, "static|c10d|etcd|etcd-v2",
     "Who listens: node rank 0, the endpoint's node, or the first in etcd"},
    {"rdzv-id", torchrun, job, "ID", "The job's name. Nodes with another are refused"},
    {"rdzv-conf", torchrun, job, "K=V,...",
     "timeout, join_timeout, last_call_timeout, is_host, store_type, and etcd's own"},
    {"join-timeout", ours, job, "SECONDS", "How long to wait for the other nodes (900)"},
    {"local-addr", torchrun, job, "HOST", "The address that others should use for this node's store"},
    {"standalone", torchrun, job, "", "One node, on a free port"},
    {"reachable", ours, job, "", "Let other jobs connect to a job on one machine, as torchft's replicas do"},
    {"token-file", ours, job, "FILE", "A secret that every node must hold. Or set GPULAUNCH_TOKEN"},
    {"store-allow", ours, job, "CIDR,...", "Admit only these networks, and this host, to the workers' store"},
    {"role", torchrun, job, "NAME", "The role of this node's workers (default)"},
    {"max-restarts", torchrun, job, "N", "Restarts of the whole job after a failure, a hang or a lost node"},
    {"spares", ours, job, "N", "Further nodes, which wait to take a lost one's place"},
    {"topology", ours, job, "PATH|off",
     "The switches above this node, as in spine1/leaf4. Neighbours get adjacent ranks"},
    {"topology-file", ours, job, "FILE", "That path, or a list of hosts and their path on each line"},
    {"segment", ours, job, "N", "Take an NVLink domain's or a switch's nodes only in whole groups of N"},
    {"node-timeout", ours, job, "SECONDS",
     "Give a silent node up after this long (60, if the job can restart or resize)"},
    {"hang-timeout", ours, job, "SECONDS", "After this long without progress, show every rank's stack and fail"},
    {"time-limit", ours, job, "TIME", "Stop the workers ahead of this, and exit with 124 (Slurm's own limit)"},
    {"stop-before", ours, job, "TIME", "How long before the limit they get the signal to save (120, or half of it)"},
    {"stop-signal", ours, job, "SIGNAL", "That signal (TERM). With none of these three flags, none is sent early"},
    {"requeue", ours, job, "N", "Under Slurm, requeue after such a stop, a pre-emption or a hardware failure"},
    {"bad-hosts-file", ours, job, "FILE|off", "Where faulty hosts are remembered (in ~/.local/state/gpulaunch)"},
    {"watch", ours, job, "off|on|full",
     "Name slow and stuck ranks, and find a failure's cause (on). With status: a live view"},

    {"check", ours, checks, "off|quick|full", "How much to prove before the entrypoint runs (quick)"},
    {"strict", ours, checks, "", "Let warnings stop the launch too"},
    {"ignore", ours, checks, "FINDING_ID", "Launch despite this finding. May be repeated"},
    {"check-timeout", ours, checks, "SECONDS", "The limit for each probe and plugin call (60)"},
    {"no-repair", ours, checks, "", "Report a broken library path, and leave it as it is"},
    {"no-nccl", ours, checks, "", "The job uses no NCCL, so do not test it"},
    {"require-rdma", ours, checks, "", "Stop, rather than let the job's traffic go over TCP"},
    {"platform", ours, checks, "NAME|none", "Use this platform's profile, and not the one that is recognised"},
    {"sysroot", ours, checks, "DIR", "With doctor, env and topo: look at a snapshot, and not at this machine"},
    {"report", ours, checks, "FILE", "Write the variables, findings and outcome as JSON"},
    {"html", command_line_only, checks, "FILE",
     "Keep a web page of the job; with doctor, of the topology and bandwidths"},
    {"json", command_line_only, checks, "", "With doctor, env, topo, status and bad-hosts: print that JSON"},

    {"module", torchrun, entrypoint, "", "SCRIPT is a module, as with python -m", 'm'},
    {"no-python", torchrun, entrypoint, "", "SCRIPT is a program"},
    {"run-path", torchrun, entrypoint, "", "Run SCRIPT with runpy.run_path"},
    {"exec", ours, entrypoint, "", "After the checks, become SCRIPT, which starts its own workers"},
    {"preload", ours, entrypoint, "MODULE,...|off",
     "Fork the workers once these are imported (default: the script's first safe imports)"},
    {"numa-binding", torchrun_no_pet, entrypoint, "MODE", "node, socket, exclusive or core-complex"},
    {"virtual-local-rank", torchrun, entrypoint, "", "Give each worker LOCAL_RANK=0 and one visible GPU"},
    {"signals-to-handle", torchrun, entrypoint, "LIST", "Signals that stop the job (SIGTERM,SIGINT,SIGHUP,SIGQUIT)"},
    {"shutdown-timeout", torchrun, entrypoint, "SECONDS", "From asking workers to stop until SIGKILL (30)"},

    {"log-dir", torchrun, output, "DIR", "Where log and error files go"},
    {"redirects", torchrun, output, "0-3|RANK:0-3,...", "Send stdout (1), stderr (2) or both (3) to files", 'r'},
    {"tee", torchrun, output, "0-3|RANK:0-3,...", "The same, and to the console with a prefix", 't'},
    {"log-line-prefix-template", torchrun, output, "TEXT", "With ${hostname}, ${rank}, ${local_rank}, ${role_name}"},
    {"local-ranks-filter", torchrun, output, "N,...", "Show only these local ranks on the console"},
    {"ranks-filter", ours, output, "N,...", "Show only these global ranks on the console"},
    {"duplicate-stdout-filters", torchrun, output, "TEXT,...", "Copy matching teed lines to filtered_stdout.log"},
    {"duplicate-stderr-filters", torchrun, output, "TEXT,...", "Copy matching teed lines to filtered_stderr.log"},

    {"events", ours, output, "FILE", "Append what happens to the job, as lines of JSON"},
    {"stacks", command_line_only, output, "", "With status: show where every rank is in its Python"},
    {"metrics-port", ours, output, "[ADDRESS:]PORT", "Serve /healthz and Prometheus's /metrics"},

    {"monitor-interval", torchrun, torchrun_only, "SECONDS", "Nothing is polled"},
    {"exit-barrier-timeout", torchrun, torchrun_only, "SECONDS", "Every node waits for the whole job"},
    {"start-method", torchrun, torchrun_only, "METHOD", "Workers are always new processes"},
    {"event-log-handler", torchrun, torchrun_only, "null|console", "Use --events"},
    {"logs-specs", torchrun_no_pet, torchrun_only, "default", "Use the output flags"},

    {"config", ours, general, "FILE", "A TOML file of settings and plugins"},
    {"site-dir", ours, general, "DIR", "Where a site's own platforms and incompatibilities are (/etc/gpulaunch)"},
    {"quiet", ours, general, "", "Print only warnings and errors"},
    {"verbose", ours, general, "", "Also print each variable's reason, and how long each step took"},
    {"print-completion", torchrun_no_pet, general, "SHELL", "Print completion for bash, zsh or tcsh"},
    {"version", command_line_only, general, "", "Print the version"},
    {"help", command_line_only, general, "", "Print this help", 'h'},
});

}  // namespace

std::string Option::variable(std::string_view prefix) const {
  return text("{}{}", prefix, upper(replace_all(name, "-", "_")));
}

std::span<const Option> all_options() { return option_table; }

const Option* find_option(std::string_view name) {
  return find_by(option_table, &Option::name, replace_all(name, "_", "-"));
}

void give(GivenOptions& given_options, const Option& option, Given given) {
  const auto [entry, added] = given_options.try_emplace(std::string(option.name), given);
  if (added) return;
  if (option.name == "ignore") {
    entry->second.value += "," + given.value;
  } else if (given.source >= entry->second.source) {
    entry->second = std::move(given);
  }
}

}  // namespace gpulaunch
