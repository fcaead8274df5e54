// What plugins are asked and what they answer. Built-in and external plugins see the same JSON: docs/architecture.md.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "launcher/base/environment.hpp"
#include "launcher/inventory/inventory.hpp"
#include "launcher/plugin/facts.hpp"
#include "launcher/plugin/finding.hpp"
#include "launcher/plugin/variables.hpp"

namespace gpulaunch {

inline constexpr int plugin_protocol = 1;

enum class Hook { describe, prepare, inspect, audit, decide, measure, configure, diagnose, cleanup };
GPULAUNCH_JSON_ENUM(Hook, "describe", "prepare", "inspect", "audit", "decide", "measure", "configure", "diagnose",
                    "cleanup")

enum class Mode { run, doctor, env };
GPULAUNCH_JSON_ENUM(Mode, "run", "doctor", "env")

enum class CheckLevel { off, quick, full };
GPULAUNCH_JSON_ENUM(CheckLevel, "off", "quick", "full")

enum class Phase { choose, verify, audit };
GPULAUNCH_JSON_ENUM(Phase, "choose", "verify", "audit")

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
};
GPULAUNCH_JSON(JobInfo, command, check, repair, python, asked_for_gpus, require_rdma, platform, site_dir, sysroot)

struct PluginSummary {
  std::string plugin;
  Phase phase = Phase::choose;
  std::string summary;
  Json details;
  double seconds = 0;  // that the phase took
};
GPULAUNCH_JSON(PluginSummary, plugin, phase, summary, details, seconds)

struct NodeInfo {
  std::string host;
  int workers = 0;      // 0 until the GPUs are known
  std::string address;  // its end of the rendezvous connection, once it has joined
  Facts facts;
};
GPULAUNCH_JSON(NodeInfo, host, workers, address, facts)

enum class Outcome { ok, failed, timed_out, stopped };
GPULAUNCH_JSON_ENUM(Outcome, "ok", "failed", "timed_out", "stopped")

struct NodeResult {
  Outcome outcome = Outcome::ok;
  Json result;
  std::string problem;
};
GPULAUNCH_JSON(NodeResult, outcome, result, problem)

struct TaskGroup {
  std::vector<int> nodes;
  Json task;
  std::vector<Json> tasks;          // instead of `task`, one for each node
  std::vector<NodeResult> results;  // filled in when the round comes back
};
GPULAUNCH_JSON(TaskGroup, nodes, task, tasks, results)

struct PluginRound {
  std::vector<TaskGroup> groups;
  bool exchange = false;
  std::optional<double> timeout;  // in place of the plugin's own
  std::string label;              // for the doctor's progress line
};
GPULAUNCH_JSON(PluginRound, groups, exchange, timeout, label)
using Rounds = std::span<const PluginRound>;

struct GroupPlace {
  int index = 0;
  int size = 1;
};
GPULAUNCH_JSON(GroupPlace, index, size)

struct Exchanged {
  bool complete = false;
  Json first;
  Json previous;
  Json next;
};
GPULAUNCH_JSON(Exchanged, complete, first, previous, next)

struct Request {
  int protocol = plugin_protocol;
  Hook hook = Hook::describe;
  double timeout = 0;
  Json settings = Json::object();
  JobInfo job;
  NodeInfo node;
  Environment env;
  std::string scratch;  // a private directory that lasts as long as the job; empty when none can be made
  Inventory inventory;  // after prepare

  // decide
  Phase phase = Phase::choose;
  std::vector<NodeInfo> nodes;
  std::vector<PluginRound> rounds;
  Json state;
  std::vector<PluginSummary> checks;  // the verdicts so far
  int expendable_nodes = 0;           // how many the job can start without

  // measure
  Json task;
  GroupPlace group;

  // from configure on
  Json plan;
  Json node_plan;

  // diagnose and cleanup
  Json failure;
  bool reports_failure = false;  // of the nodes that share a console, this is the one that prints it
};
GPULAUNCH_JSON(Request, protocol, hook, timeout, settings, job, node, env, scratch, inventory, phase, nodes, rounds,
               state, checks, expendable_nodes, task, group, plan, node_plan, failure, reports_failure)

struct Reply {
  Findings findings;

  // describe
  std::vector<int> protocols;
  Strings hooks;

  // prepare and configure
  std::vector<Change> changes;

  // inspect and audit
  Json facts;
  bool audit = false;  // there is more to look at, which need not hold up the other checks

  // decide: a round, or else a verdict
  std::optional<PluginRound> round;
  Json state;
  Json plan;
  std::vector<Json> node_plans;
  Strings exclude;
  std::string summary;
  Json details;

  // measure
  Json result;
  bool halt = false;
};
GPULAUNCH_JSON(Reply, findings, protocols, hooks, changes, facts, audit, round, state, plan, node_plans, exclude,
               summary, details, result, halt)

// Checks what the types cannot, and completes the findings' ids and nodes. Throws with the reason.
void validate_reply(Reply& reply, const std::string& plugin, const Request& request);

}  // namespace gpulaunch
