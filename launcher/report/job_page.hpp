#pragma once

#include "launcher/report/timeline.hpp"

namespace gpulaunch {

// A run as one page. Until the job has ended, it reloads itself.
std::string job_page(const LaunchState& state, const Timeline& timeline, double now);

}  // namespace gpulaunch
