// What the stand-in libcuda and NVML both know of a GPU.
#pragma once

#include <cerrno>
#include <fstream>

#include "tests/standins/script.hpp"

// Slurm's ConstrainDevices leaves a GPU's device file in place, and denies it by cgroup (cgroup.conf manual).
inline bool is_denied(int gpu) {
  return ::access(("/dev/nvidia" + std::to_string(gpu)).c_str(), R_OK | W_OK) != 0 && errno != ENOENT;
}

// With STANDIN_SLEEPS, a GPU saves power until it gets a context.
inline std::string waking_mark(int gpu) { return setting("STANDIN_DIRECTORY") + "/awake-" + std::to_string(gpu); }
inline bool is_asleep(int gpu) {
  return number("STANDIN_SLEEPS", 0) != 0 && ::access(waking_mark(gpu).c_str(), F_OK) != 0;
}
inline void wake(int gpu) {
  if (is_asleep(gpu)) std::ofstream(waking_mark(gpu)).flush();
}
