// Tests steer the stand-ins with STANDIN_* variables.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <string>

// With PROBE_ before its name, a variable counts everywhere but under the stand-in torch, and so makes probes lie.
inline std::string setting(const char* name) {
  const char* lie =
      std::getenv("STANDIN_IN_TORCH") == nullptr ? std::getenv((std::string("PROBE_") + name).c_str()) : nullptr;
  const char* value = lie != nullptr ? lie : std::getenv(name);
  return value != nullptr ? value : "";
}

inline int number(const char* name, int otherwise) {
  return setting(name).empty() ? otherwise : std::stoi(setting(name));
}

// Picks one node for a fault, whatever its rank in a test: STANDIN_ONLY_IF names a variable, and STANDIN_ENDS_WITH
// how its value must end.
inline bool is_chosen() { return setting(setting("STANDIN_ONLY_IF").c_str()).ends_with(setting("STANDIN_ENDS_WITH")); }

// NVML makes this file when its fabric has finished starting.
inline std::string fabric_mark() { return setting("STANDIN_DIRECTORY") + "/fabric-is-up"; }
inline bool fabric_is_up() { return ::access(fabric_mark().c_str(), F_OK) == 0; }

[[noreturn]] inline void hang() {
  while (true) ::pause();
}
