// What the leader and the other agents tell each other inside the payloads that the server relays.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "launcher/inventory/system.hpp"
#include "launcher/plugin/protocol.hpp"

namespace gpulaunch {

// In a node's Join.
struct NodeReport {
  Facts::Texts facts;
  Findings findings;
  Strings plugins;
  bool strict = false;
  std::optional<EntrypointProblem> problem;
  std::string entrypoint;
  std::string address;         // its end of the connection to the server
  std::string server_address;  // the other end
  std::string local_addr;
  std::string why_no_store;  // empty when its workers can use our store
  bool jax = false;
  bool audits = false;
};
GPULAUNCH_JSON(NodeReport, facts, findings, plugins, strict, problem, entrypoint, address, server_address, local_addr,
               why_no_store, jax, audits)

enum class Step { measure, configure, reserve_ports, reach, diagnose, audit };
GPULAUNCH_JSON_ENUM(Step, "measure", "configure", "reserve_ports", "reach", "diagnose", "audit")

struct Plans {
  Json plan;
  Json node_plan;

  bool operator==(const Plans&) const = default;
};
GPULAUNCH_JSON(Plans, plan, node_plan)

// In a Task.
struct Order {
  Step step = Step::measure;
  std::string plugin;
  Json task;
  bool exchange = false;
  double timeout = 0;
  std::string label;
  std::map<std::string, Plans> plans;
  std::string host;  // to reach, or to listen on
  int port = 0;
  bool serves_store = false;  // on the port that it reserves
};
GPULAUNCH_SPARSE_JSON(Order, step, plugin, task, exchange, timeout, label, plans, host, port, serves_store)

// In a Result.
struct StepReport {
  NodeResult outcome;
  Findings findings;
  bool halt = false;
};
GPULAUNCH_JSON(StepReport, outcome, findings, halt)

struct ReservedPorts {
  int master = 0;
  int jax = 0;
  int proof = 0;  // accepts connections until the workers start
};
GPULAUNCH_JSON(ReservedPorts, master, jax, proof)

// Where workers find each other. An empty host is the server's, and port 0 is the server's.
struct Wiring {
  bool store_is_served = true;
  std::string master_host;
  int master_port = 0;
  std::string rank_zero_host;
  int jax_port = 0;
  std::string server_address;  // as nodes on other machines dialled it
};
GPULAUNCH_JSON(Wiring, store_is_served, master_host, master_port, rank_zero_host, jax_port, server_address)

// In the Verdict, for every node.
struct CheckReport {
  Findings findings;
  std::vector<PluginSummary> summaries;
  bool strict = false;
  bool checks_repeat = false;  // without some nodes
  bool earlier_checks_stand = false;
  Wiring wiring;
};
GPULAUNCH_JSON(CheckReport, findings, summaries, strict, checks_repeat, earlier_checks_stand, wiring)

}  // namespace gpulaunch
