// The doctor's report as one page with no scripts and no other files.
#pragma once

#include "launcher/report/launch_state.hpp"

namespace gpulaunch {

std::string html_report(const LaunchState& state);

}  // namespace gpulaunch
