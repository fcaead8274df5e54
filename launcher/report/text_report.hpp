// A launch in words.
#pragma once

#include <string>
#include <vector>

#include "launcher/report/outcome.hpp"

namespace gpulaunch {

struct ReportLine {
  bool important = false;  // shown even under --quiet
  std::string words;
};

std::string describe_job(const LaunchOutcome& outcome, bool with_python);
Strings describe_checks(const LaunchOutcome& outcome);
Strings describe_variables(const LaunchOutcome& outcome);
// Findings that differ only in their node are told once.
std::vector<ReportLine> describe_findings(const Findings& findings, const LaunchOutcome& outcome);
Strings describe_failure(const Failure& failure);
Strings describe_ending(const message::End& ending);

std::string doctor_report(const LaunchOutcome& outcome);
// For `eval`. Values are quoted, and reasons cannot leave their comment.
std::string shell_script(const LaunchOutcome& outcome);

}  // namespace gpulaunch
