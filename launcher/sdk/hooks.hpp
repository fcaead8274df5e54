// What plugins are asked and what they answer. Built-in and external plugins see the same JSON: docs/plugins.md.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <any>
#include "launcher/model/activity.hpp"
#include "launcher/model/check_report.hpp"
#include "launcher/model/facts.hpp"
#include "launcher/model/failure.hpp"
#include "launcher/model/settings.hpp"
#include "launcher/model/variables.hpp"
#include "launcher/sdk/values.hpp"

namespace gpulaunch {

inline constexpr int plugin_protocol = 1;

enum class Hook { describe, prepare, inspect, audit, decide, measure, configure, diagnose, cleanup, monitor };
GPULAUNCH_JSON_ENUM(Hook, "describe", "prepare", "inspect", "audit", "decide", "measure", "configure", "diagnose",
                    "cleanup", "monitor")

struct NodeInfo {
  std::string host;
  int workers = 0;      // 0 until the GPUs are known
  std::string address;  // its end of the rendezvous connection, once it has joined
  Facts facts;
  bool is_remembered = false;  // for a fault in an earlier job, and so worth a fuller check
};
GPULAUNCH_JSON(NodeInfo, host, workers, address, facts, is_remembered)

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
  std::string waiting;            // said now and then, once the round takes long
};
GPULAUNCH_JSON(PluginRound, groups, exchange, timeout, label, waiting)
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

// What every hook is given.
struct Request {
  double timeout = 0;
  Json settings = Json::object();
  JobInfo job;
  NodeInfo node;
  Environment env;
  std::string scratch;  // a private directory that lasts as long as the job; empty when none can be made
  Inventory inventory;  // after prepare
  Json plan;            // the plugin's own, once it has made one
  Json node_plan;
};
GPULAUNCH_JSON(Request, timeout, settings, job, node, env, scratch, inventory, plan, node_plan)

struct FindingsReply {
  Findings findings;
};
GPULAUNCH_JSON(FindingsReply, findings)

struct DescribeReply {
  Findings findings;
  std::vector<int> protocols;
  Strings hooks;
};
GPULAUNCH_JSON(DescribeReply, findings, protocols, hooks)

struct ChangesReply {
  Findings findings;
  std::vector<Change> changes;
};
GPULAUNCH_JSON(ChangesReply, findings, changes)

struct FactsReply {
  Findings findings;
  Json facts;
  bool audit = false;  // there is more to look at, which need not hold up the other checks
};
GPULAUNCH_JSON(FactsReply, findings, facts, audit)

// A round, or else a verdict.
struct DecideReply {
  Findings findings;
  std::optional<PluginRound> round;
  Json state;
  Json plan;
  std::vector<Json> node_plans;
  Strings exclude;
  std::string summary;
  Json details;
};
GPULAUNCH_JSON(DecideReply, findings, round, state, plan, node_plans, exclude, summary, details)

struct MeasureReply {
  Findings findings;
  Json result;
  bool halt = false;
  std::optional<ProfilerTrial> profiler;  // from the built-in plugin that runs the launch's collective
};
GPULAUNCH_JSON(MeasureReply, findings, result, halt, profiler)

// One of many, for as long as the workers run.
struct MonitorReply {
  Findings findings;
  std::vector<Reading> readings;  // in place of the last reply's
};
GPULAUNCH_JSON(MonitorReply, findings, readings)

struct DecideInput {
  Phase phase = Phase::choose;
  std::vector<NodeInfo> nodes;
  std::vector<PluginRound> rounds;
  Json state;
  std::vector<PluginSummary> checks;  // the verdicts so far
  int expendable_nodes = 0;           // how many the job can start without
  mutable std::any memory;            // a built-in plugin's own, from one call of a phase to the next
};
GPULAUNCH_JSON(DecideInput, phase, nodes, rounds, state, checks, expendable_nodes)

struct MeasureInput {
  Json task;
  GroupPlace group;
};
GPULAUNCH_JSON(MeasureInput, task, group)

struct FailureInput {
  std::optional<Failure> failure;
  bool reports_failure = false;  // of the nodes that share a console, this is the one that prints it
};
GPULAUNCH_JSON(FailureInput, failure, reports_failure)

// A hook's request: the common part, and its own inputs.
template <Hook Which, class ItsReply, class... Inputs>
struct HookRequest : Request, Inputs... {
  static constexpr Hook hook = Which;
  using Reply = ItsReply;

  // In protocol 1, a request has the other hooks' fields too.
  [[nodiscard]] Json write() const {
    Json json = static_cast<const Request&>(*this);
    json.update(DecideInput());
    json.update(MeasureInput());
    json.update(FailureInput());
    (json.update(static_cast<const Inputs&>(*this)), ...);
    json.update({{"protocol", plugin_protocol}, {"hook", hook}});
    return json;
  }
  static HookRequest read(const Json& json) { return {json.get<Request>(), json.get<Inputs>()...}; }
};

using DescribeRequest = HookRequest<Hook::describe, DescribeReply>;
using PrepareRequest = HookRequest<Hook::prepare, ChangesReply>;
using InspectRequest = HookRequest<Hook::inspect, FactsReply>;
using AuditRequest = HookRequest<Hook::audit, FactsReply>;
using DecideRequest = HookRequest<Hook::decide, DecideReply, DecideInput>;
using MeasureRequest = HookRequest<Hook::measure, MeasureReply, MeasureInput>;
using ConfigureRequest = HookRequest<Hook::configure, ChangesReply>;
using DiagnoseRequest = HookRequest<Hook::diagnose, FindingsReply, FailureInput>;
using CleanupRequest = HookRequest<Hook::cleanup, FindingsReply, FailureInput>;
using MonitorRequest = HookRequest<Hook::monitor, MonitorReply>;

}  // namespace gpulaunch
