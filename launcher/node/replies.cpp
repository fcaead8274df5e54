#include "launcher/node/replies.hpp"

#include <set>

namespace gpulaunch {
namespace {

constexpr std::size_t max_text = 2000;
constexpr std::size_t max_findings_in_reply = 100000;
// The kernel refuses to start a program with a variable of 128 KiB.
constexpr std::size_t max_variable_size = 64U << 10U;

void require(bool condition, const std::string& problem) {
  if (!condition) throw std::runtime_error(problem);
}

void shorten(std::string& value) {
  if (value.size() > max_text) value = value.substr(0, max_text) + "...";
}

void validate_change(Change& change) {
  require(is_variable_name(change.name), text("'{}' is not a variable's name", change.name.substr(0, 80)));
  require(!change.why.empty(), text("the change to {} has no `why`", change.name));
  require(change.value.find('\0') == std::string::npos && change.value.size() <= max_variable_size,
          text("the value for {} holds a NUL or is over 64 KiB", change.name));
  require(change.action != ChangeAction::prepend || !change.value.empty(), "nothing to prepend to " + change.name);
  shorten(change.why);
}

void validate_round(PluginRound& round, int nodes) {
  require(round.timeout.value_or(1) > 0, "a round's `timeout` must be above 0");
  shorten(round.label);
  shorten(round.waiting);
  std::set<int> seen;
  for (auto& group : round.groups) {
    require(group.tasks.empty() || group.tasks.size() == group.nodes.size(), "a group needs one task for each node");
    group.results.clear();
    for (const int node : group.nodes) {
      require(node >= 0 && node < nodes, text("the round names node {}, and the job has {}", node, nodes));
      require(seen.insert(node).second, text("node {} is in the round twice", node));
    }
  }
  require(!seen.empty(), "the round has no nodes");
}

}  // namespace

void validate_findings(Findings& findings, const std::string& plugin, const std::string& node) {
  require(findings.size() <= max_findings_in_reply, "too many findings");
  for (auto& finding : findings) {
    require(!finding.id.empty() && !finding.message.empty(), "a finding needs an `id` and a `message`");
    if (!finding.id.starts_with(plugin + ".")) finding.id = plugin + "." + finding.id;
    if (finding.node.empty()) finding.node = node;
    finding.ignored = false;
    for (auto* field : {&finding.id, &finding.message, &finding.fix, &finding.node}) shorten(*field);
  }
}

void validate_protocols(const std::vector<int>& protocols) {
  require(has(protocols, plugin_protocol),
          text("its `protocols` does not list {}, which this gpulaunch speaks", plugin_protocol));
}

void validate_changes(std::vector<Change>& changes) {
  for (auto& change : changes) validate_change(change);
}

void validate_decision(DecideReply& reply, std::size_t nodes) {
  shorten(reply.summary);
  if (reply.round) validate_round(*reply.round, static_cast<int>(nodes));
  require(reply.node_plans.empty() || reply.node_plans.size() == nodes, "`node_plans` needs one entry for each node");
}

}  // namespace gpulaunch
