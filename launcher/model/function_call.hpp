// A job that the Python package has started. The two trade files in a private directory, which gpulaunch never parses.
#pragma once

#include <string_view>

namespace gpulaunch::function_call {

inline constexpr const char* directory_variable = "GPULAUNCH_INTERNAL_CALL";
// The caller's pid. The job must not outlive it.
inline constexpr const char* caller_variable = "GPULAUNCH_INTERNAL_CALLER";
// How the names start of files for the workers, and of files for the caller.
inline constexpr std::string_view input_prefix = "in.";
inline constexpr std::string_view output_prefix = "out.";
// The function's text, which the checks read as they would a script's.
inline constexpr const char* source_file = "in.source.py";
// Why the launch stopped before it had a report.
inline constexpr const char* error_file = "out.error";

}  // namespace gpulaunch::function_call
