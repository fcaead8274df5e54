// A job as gpulaunch status shows it.
#pragma once

#include "launcher/protocol/messages.hpp"

namespace gpulaunch {

// Of the checks, and then of the monitors.
Findings findings_of(const message::JobView& job);
std::string describe_status(const message::JobView& job, std::size_t most_ranks);

}  // namespace gpulaunch
