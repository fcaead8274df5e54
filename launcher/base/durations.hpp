#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace gpulaunch {

// Seconds, from "90", "1h30m", or Slurm's "MM:SS", "HH:MM:SS" and "D-HH[:MM[:SS]]". Nothing for any other text.
std::optional<double> parse_duration(std::string_view words);
// "0.4 s", "95 s", "4:00:00"
std::string describe_duration(double seconds);

}  // namespace gpulaunch
