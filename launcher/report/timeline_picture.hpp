#pragma once

#include "launcher/report/timeline.hpp"

namespace gpulaunch {

// Attempts and events, and under them each rank's lateness, on one axis of time. SVG.
std::string timeline_picture(const Timeline& timeline, double now);

}  // namespace gpulaunch
