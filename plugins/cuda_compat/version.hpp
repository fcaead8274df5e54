// Python's version numbers (PEP 440), which libraries' also fit.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <string_view>

namespace gpulaunch::cuda_compat {

// A local part, such as +cu124, is dropped.
struct Version {
  std::array<std::int64_t, 5> release{};
  int stage = 0;  // -4 for a development release, -3 to -1 for a, b and rc, 0 for the release, 1 after it
  std::int64_t stage_number = 0;

  static std::optional<Version> parse(std::string_view source);
  auto operator<=>(const Version&) const = default;
};

// ">=2.6,<2.10", "==2.8.*", "*". Nothing when the range is malformed.
std::optional<bool> is_in_range(const Version& version, std::string_view range);

}  // namespace gpulaunch::cuda_compat
