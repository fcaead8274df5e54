// Tests steer the stand-ins with STANDIN_* variables.
#pragma once

#include <unistd.h>

#include <cstdlib>
#include <string>

inline std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

inline int number(const char* name, int otherwise) {
  return setting(name).empty() ? otherwise : std::stoi(setting(name));
}

[[noreturn]] inline void hang() {
  while (true) ::pause();
}
