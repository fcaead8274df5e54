// Flags that contradict the scheduler, or stand in the wrong place. They are found before the wait for the other nodes.
// No I/O.
#pragma once

#include "launcher/placement/place.hpp"

namespace gpulaunch {

inline constexpr const char* extra_tasks_id = "launcher.extra_tasks";

// For a process that joins others under torchrun's flags. Fills in the placement's hints.
// Throws UsageError where the job cannot be what was meant, unless that id is among the ignored.
void look_for_mistakes(const RendezvousSettings& settings, const Environment& env, const Strings& ignored,
                       Placement& placement);

// Throws UsageError.
void check_segments(int segment, NodeCount nodes);

// A hint, when the script is given a flag that places the node. It may have one of that name itself.
std::string look_for_a_stray_flag(const Strings& entrypoint);

}  // namespace gpulaunch
