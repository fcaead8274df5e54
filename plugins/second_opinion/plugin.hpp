// Runs a checked all-reduce under the job's own Python and framework, when the leader asks.
#pragma once

#include "launcher/sdk/plugin.hpp"

namespace gpulaunch::second_opinion {

BuiltinPlugin plugin();

}  // namespace gpulaunch::second_opinion
