// What a job will do for itself, as far as its text shows. Nothing is run.
#pragma once

#include "launcher/model/inventory.hpp"

namespace gpulaunch {

// `sources` are the entrypoint and its own modules.
ScriptText judge_script(const Strings& sources, const Strings& arguments);
// For probes alone. The entrypoint is a file or a module, and modules are looked for along `search_path`.
ScriptText read_script(const Strings& entrypoint, const Strings& search_path);

}  // namespace gpulaunch
