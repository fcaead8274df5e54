#pragma once

#include "launcher/report/launch_state.hpp"

namespace gpulaunch {

// Prints what the user should see of an event, given the state after it.
void show_on_console(const Event& event, const LaunchState& state);
void show_findings(const Findings& findings, const LaunchState& state, bool can_stop_launch = true);

}  // namespace gpulaunch
