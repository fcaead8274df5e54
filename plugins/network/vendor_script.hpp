// Learns what a vendor's shell script would set. For probes alone.
#pragma once

#include "launcher/sdk/machine.hpp"
#include "launcher/sdk/values.hpp"

namespace gpulaunch::network {

struct ScriptEffect {
  Environment variables;  // only those of the communication libraries
  Strings library_path;   // entries that it adds
  std::string problem;
};

// A script from under --sysroot may be a stranger's, so it gets a restricted shell that can start no program.
ScriptEffect read_vendor_script(const Tree& tree, const fs::path& script, const Environment& env, double seconds);

}  // namespace gpulaunch::network
