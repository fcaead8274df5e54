// What the leader and the other agents tell each other inside the payloads that the server relays.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>
#include "launcher/node/node.hpp"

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
  int gpus = 0;  // 1 where there are some, and they could not be counted
  bool script_steers_nccl = false;
};
GPULAUNCH_JSON(NodeReport, facts, findings, plugins, strict, problem, entrypoint, address, server_address, local_addr,
               why_no_store, jax, audits, gpus, script_steers_nccl)

enum class Step { measure, configure, adopt, reserve_ports, reach, diagnose, audit, inspect };
GPULAUNCH_JSON_ENUM(Step, "measure", "configure", "adopt", "reserve_ports", "reach", "diagnose", "audit", "inspect")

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
  std::string waiting;
  Setup setup = Setup::ours;  // to measure under, or for the workers
};
GPULAUNCH_SPARSE_JSON(Order, step, plugin, task, exchange, timeout, label, plans, host, port, serves_store, waiting,
                      setup)

// In a Result.
struct StepReport {
  NodeResult outcome;
  Findings findings;
  bool halt = false;
};
GPULAUNCH_JSON(StepReport, outcome, findings, halt)

// The result of inspecting a node again.
struct Inspection {
  Facts::Texts facts;
  bool audits = false;
};
GPULAUNCH_JSON(Inspection, facts, audits)

struct ReservedPorts {
  int master = 0;
  int jax = 0;
  int proof = 0;  // accepts connections until the workers start
};
GPULAUNCH_JSON(ReservedPorts, master, jax, proof)

}  // namespace gpulaunch
