#include "launcher/report/text_report.hpp"

#include <ctime>

#include "launcher/base/durations.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/diagnosis/ranks.hpp"

namespace gpulaunch {
namespace {

Strings describe_hardware(const Inventory& inventory) {
  Strings lines;
  for (const auto& gpu : inventory.gpus) {
    const auto from_driver = text("{} GiB, sm_{}{}, {}", (gpu.memory_bytes + (1U << 29U)) >> 30U, gpu.compute_major,
                                  gpu.compute_minor, gpu.uuid);
    lines.push_back(
        text("GPU {}: {}, {}", gpu.selector, gpu.name, gpu.memory_bytes > 0 ? from_driver : gpu.pci_address));
  }
  for (const auto& nic : inventory.nics) {
    if (nic.loopback || nic.addresses.empty()) continue;
    lines.push_back(text(
        "NIC {}: {}/{}, MTU {}{}{}", nic.name, nic.addresses.front().address, nic.addresses.front().prefix, nic.mtu,
        nic.speed_mbps > 0 ? text(", {:g} Gb/s", nic.speed_mbps / 1000.0) : "", nic.running ? "" : ", no carrier"));
  }
  for (const auto& port : inventory.rdma_ports) {
    lines.push_back(text("RDMA {}: {}, {:g} Gb/s, {}{}", port.name(), port.link_layer, port.rate_gbps,
                         port.active ? "active" : "down",
                         port.unusable.empty() ? "" : text(", unusable ({})", port.unusable)));
  }
  if (const auto& python = inventory.python; !python.executable.empty()) {
    lines.push_back(text("Python: {} ({}), {}", python.executable, python.chosen_by,
                         python.torch ? "torch " + python.torch->version : "no torch"));
  }
  return lines;
}

std::string section(const std::string& title, const Strings& lines) {
  std::string out = lines.empty() ? "" : printable(title) + '\n';
  for (const auto& line : lines) out += text("  {}\n", printable(line));
  return out;
}

std::string headline_of(const Failure& failure) {
  if (failure.kind == FailureKind::lost_node) return text("the job lost the node {}: {}", failure.host, failure.detail);
  if (failure.kind == FailureKind::hang) return "the job hung: " + failure.detail;
  const auto worker =
      text("rank {} on {} (local rank {}, pid {})", failure.rank, failure.host, failure.local_rank, failure.pid);
  const auto diagnosis = failure.diagnosis.value_or(Diagnosis());
  if (!diagnosis.ranks.empty()) {
    return text("the job failed because of {}: {} {}", name_with_host(diagnosis.ranks, diagnosis.host), worker,
                failure.detail);
  }
  if (failure.kind != FailureKind::communication || diagnosis.confidence != Confidence::unknown)
    return text("the job failed: {} {}", worker, failure.detail);
  return text(
      "the job failed, and the cause is unknown: every worker that failed had lost contact with a peer. "
      "The first was {}, which {}",
      worker, failure.detail);
}

}  // namespace

std::string local_time(double time, const char* format) {
  const auto seconds = static_cast<std::time_t>(time);
  std::tm parts{};
  ::localtime_r(&seconds, &parts);
  std::array<char, 64> words{};
  return {words.data(), std::strftime(words.data(), words.size(), format, &parts)};
}

std::string summary_of(const Failure& failure) {
  if (failure.kind == FailureKind::lost_node) return text("lost {}: {}", failure.host, failure.detail);
  const auto cause = failure.diagnosis.value_or(Diagnosis()).cause;
  if (failure.kind == FailureKind::hang || failure.kind == FailureKind::communication)
    return cause.empty() ? headline_of(failure) : cause;
  return text("rank {} on {} {}{}{}", failure.rank, failure.host, failure.detail,
              failure.exception.empty() ? "" : ": " + failure.exception, cause.empty() ? "" : text(" ({})", cause));
}

std::vector<SharedFinding> merge_by_node(const Findings& findings) {
  std::vector<SharedFinding> merged;
  for (const auto& finding : findings) {
    auto* same = find_by(
        merged,
        [&](const SharedFinding& other) {
          return other.finding->id == finding.id && other.finding->message == finding.message &&
                 other.finding->ignored == finding.ignored;
        },
        true);
    if (same == nullptr) same = &merged.emplace_back(SharedFinding{&finding});
    if (!finding.node.empty()) add_once(same->nodes, finding.node);
  }
  return merged;
}

std::string describe_job(const LaunchState& state, bool with_python) {
  const auto place = state.place.value_or(message::Assigned());
  const auto& python = state.inventory.python.executable;
  return text("{} on {}{}{}", counted(place.world_size, "worker"), counted(place.nodes, "node"),
              state.is_one_machine && place.nodes > 1 ? ", all on this machine" : "",
              with_python && !python.empty() ? ", under " + python : "");
}

Strings describe_checks(const LaunchState& state) {
  Strings lines;
  for (const auto& check : state.summaries) {
    if (!check.summary.empty()) lines.push_back(text("{}: {}", check.plugin, check.summary));
  }
  return lines;
}

Strings describe_variables(const LaunchState& state) {
  return collect(state.variables, [](const auto& variable) {
    const auto& [name, entry] = variable;
    return text("{}{}  ({})", name, entry.value ? "=" + *entry.value : " is unset", entry.why);
  });
}

std::vector<ReportLine> describe_findings(const Findings& findings, const LaunchState& state, bool can_stop_launch) {
  const FindingPolicy policy{.strict = state.strict};
  const int nodes_in_job = state.place ? state.place->nodes : 1;
  std::vector<ReportLine> lines;
  for (const auto& [finding, nodes] : merge_by_node(findings)) {
    // One warning speaks for all the suspicions that were overruled.
    if (finding->is_suspicion() && finding->severity == Severity::note) continue;
    const bool important = finding->severity <= Severity::warning && !finding->ignored;
    auto where = nodes.empty() ? "" : " on " + abbreviate(nodes, 4);
    if (std::ssize(nodes) == nodes_in_job && !important) where.clear();
    lines.push_back({important, text("{}{}{}: {} [{}]", finding->ignored ? "ignored " : "", name_of(finding->severity),
                                     where, finding->message, finding->id)});
    if (!finding->fix.empty() && !finding->ignored) lines.push_back({important, "  fix: " + finding->fix});
    const bool is_left_out = std::ranges::any_of(findings, [&names = nodes](const Finding& other) {
      return other.id.ends_with(".host_excluded") && other.severity == Severity::warning && has(names, other.node);
    });
    if (can_stop_launch && policy.is_fatal(*finding) && !is_left_out)
      lines.push_back({true, "  to launch anyway: --ignore " + finding->id});
  }
  return lines;
}

Strings describe_failure(const Failure& failure) {
  Strings lines{headline_of(failure)};
  if (const auto& diagnosis = failure.diagnosis) {
    if (!diagnosis->cause.empty())
      lines.push_back(text("  {}cause: {} [{}]", diagnosis->confidence == Confidence::certain ? "" : "likely ",
                           diagnosis->cause, diagnosis->id));
    if (!diagnosis->cure.empty()) lines.push_back("  fix: " + diagnosis->cure);
    for (const auto& line : diagnosis->evidence) lines.push_back("  - " + line);
  }
  if (failure.kind == FailureKind::killed && !failure.output.empty())
    lines.emplace_back("  its last output, which may have nothing to do with it:");
  for (const auto& line : split(failure.output, '\n')) lines.push_back("  | " + line);
  if (!failure.error_file.empty()) lines.push_back("  error file: " + failure.error_file);
  return lines;
}

Strings describe_stop(const StopReport& stop) {
  Strings lines;
  const auto add = [&](const RankTally& tally, const std::string& what) {
    const auto unlisted = tally.count - std::ssize(tally.ranks);
    if (!tally.ranks.empty())
      lines.push_back(
          text("{}{} {}", name_ranks(tally.ranks), unlisted > 0 ? text(" and {} more", unlisted) : "", what));
  };
  add(stop.in_time, "ended in time");
  add(stop.killed, "did not end in time, and got SIGKILL. To allow more time, raise --stop-before");
  add(stop.failed, "failed while stopping");
  add(stop.no_handler, text("could not save: {} had no handler for {}. Give it one, or choose another --stop-signal",
                            stop.script, stop.signal));
  return lines;
}

std::string describe_time_spent(const TimeSpent& spent) {
  return text(
      "of {} in all, the workers ran for {} ({:.0f}%). Restarting took {}, checking {} and waiting {}. That share is "
      "an upper bound on useful time, as work since a checkpoint is done again",
      describe_duration(spent.total()), describe_duration(spent.running),
      100 * spent.running / std::max(spent.total(), 1e-9), describe_duration(spent.restarting),
      describe_duration(spent.checking), describe_duration(spent.waiting));
}

Strings describe_ending(const message::End& ending) {
  auto lines =
      ending.failure ? describe_failure(*ending.failure) : Strings(ending.reason.empty() ? 0 : 1, ending.reason);
  for (const auto& line : describe_stop(ending.stop.value_or(StopReport()))) lines.push_back("  " + line);
  if (ending.causes.empty()) return lines;
  lines.push_back(text("{}. The attempts ended like this, first one first:",
                       ending.spent_restarts > 0
                           ? text("the restarts ran out (--max-restarts {})", ending.spent_restarts)
                           : "the job had restarted"));
  for (const auto& [attempt, times, failure] : ending.causes) {
    lines.push_back(
        text("  attempt {}{}: {}", attempt, times > 1 ? text(" and {} more", times - 1) : "", summary_of(failure)));
  }
  return lines;
}

Strings describe_cause(const LaunchState& state) {
  auto lines = describe_ending(state.ending.value_or(message::End()));
  for (const auto& line : describe_findings(state.findings, state)) {
    if (line.important) lines.push_back(line.words);
  }
  return lines;
}

Rows check_rows(const LaunchState& state) {
  Strings plugins;
  for (const auto& check : state.summaries) add_once(plugins, check.plugin);
  const auto plugin_of = [](const Finding& finding) { return finding.id.substr(0, finding.id.find('.')); };
  for (const auto& finding : state.findings) add_once(plugins, plugin_of(finding));
  Rows rows{{"Check", "Result", "Summary"}};
  for (const auto& plugin : plugins) {
    const auto any = [&](Severity severity) {
      return std::ranges::any_of(state.findings, [&](const Finding& f) {
        return f.severity == severity && !f.ignored && plugin_of(f) == plugin;
      });
    };
    Strings summaries;
    for (const auto& check : state.summaries) {
      if (check.plugin == plugin && !check.summary.empty()) summaries.push_back(check.summary);
    }
    const char* result = "ok";
    if (any(Severity::skipped)) result = summaries.empty() ? "skipped" : "partly skipped";
    if (any(Severity::warning)) result = "warning";
    if (any(Severity::error)) result = "failed";
    rows.push_back({plugin, result, join(summaries, "; ")});
  }
  return rows;
}

std::string doctor_verdict(const LaunchState& state) {
  const auto count = [&](Severity severity) {
    return std::ranges::count(state.findings, severity, &Finding::severity);
  };
  const bool passed = state.ending && state.ending->status == 0;
  return text("{}: {}; {}, {}", passed ? "Ready" : "Not ready", describe_job(state, false),
              counted(count(Severity::error), "error"), counted(count(Severity::warning), "warning"));
}

std::string doctor_report(const LaunchState& state) {
  return section("This node, " + state.host, describe_hardware(state.inventory)) +
         section("Variables", describe_variables(state)) +
         section("Findings", collect(describe_findings(state.findings, state), &ReportLine::words)) +
         text("\n{}{}\n", table_of(check_rows(state)), doctor_verdict(state));
}

std::string shell_script(const LaunchState& state) {
  std::string script;
  for (const auto& [name, entry] : state.variables) {
    if (entry.by == "user") {
      script += text("# {}\n", printable(text("{}={} is {}", name, entry.value.value_or(""), entry.why)));
    } else {
      script += text("# {}\n{}\n", printable(entry.why),
                     entry.value ? text("export {}={}", name, shell_quote(*entry.value)) : "unset " + name);
    }
  }
  return script;
}

}  // namespace gpulaunch
