// A launch in words.
#pragma once

#include <string>
#include <vector>

#include "launcher/report/launch_state.hpp"
#include "launcher/report/table.hpp"

namespace gpulaunch {

struct ReportLine {
  bool important = false;  // shown even under --quiet
  std::string words;
};

std::string describe_job(const LaunchState& state, bool with_python);
Strings describe_checks(const LaunchState& state);
Strings describe_variables(const LaunchState& state);
// Findings that differ only in their node are told once.
std::vector<ReportLine> describe_findings(const Findings& findings, const LaunchState& state,
                                          bool can_stop_launch = true);
Strings describe_failure(const Failure& failure);
// Of seconds since the epoch, in strftime's format.
std::string local_time(double time, const char* format);
// In one line.
std::string summary_of(const Failure& failure);
Strings describe_ending(const message::End& ending);
// Which ranks ended in time, and which did not.
Strings describe_stop(const StopReport& stop);
std::string describe_time_spent(const TimeSpent& spent);
// The ending, and then the errors and warnings.
Strings describe_cause(const LaunchState& state);

// Findings that differ only in their node, as one.
struct SharedFinding {
  const Finding* finding;
  Strings nodes;
};
std::vector<SharedFinding> merge_by_node(const Findings& findings);

// A row for each plugin.
Rows check_rows(const LaunchState& state);
// "Ready: 16 workers on 2 nodes; 0 errors, 1 warning"
std::string doctor_verdict(const LaunchState& state);
std::string doctor_report(const LaunchState& state);
// For `eval`. Values are quoted, and reasons cannot leave their comment.
std::string shell_script(const LaunchState& state);

}  // namespace gpulaunch
