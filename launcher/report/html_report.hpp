// The doctor's report as one page with no scripts and no other files.
#pragma once

#include "launcher/report/outcome.hpp"

namespace gpulaunch {

std::string html_report(const LaunchOutcome& outcome);

}  // namespace gpulaunch
