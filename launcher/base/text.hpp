#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gpulaunch {

using Strings = std::vector<std::string>;

std::string format_arguments(fmt::string_view pattern, fmt::format_args arguments);

// fmt::format, with the formatting machinery compiled once instead of in every file.
template <class... Args>
std::string text(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  return format_arguments(pattern, fmt::make_format_args(arguments...));
}

std::string_view trim(std::string_view value);
std::string lower(std::string_view value);
std::string upper(std::string_view value);
std::string replace_all(std::string_view value, std::string_view from, std::string_view to);
inline bool contains(std::string_view value, std::string_view part) {
  return value.find(part) != std::string_view::npos;
}

// Keeps empty fields; an empty input has none.
Strings split(std::string_view value, char separator);
// Trims each field and drops the empty ones.
Strings split_list(std::string_view value, char separator);
std::string join(const Strings& parts, std::string_view separator);
// "a, b, c and 5 more"
std::string abbreviate(const Strings& names, std::size_t most = 8);
// "1 node", "3 nodes"
std::string counted(std::int64_t count, std::string_view noun);
// "940 Mb/s", "12.5 Gb/s"
std::string describe_rate(double bits_per_second);
std::string last_lines(std::string_view value, std::size_t count);

// Both accept the whole text or nothing.
std::optional<std::int64_t> parse_integer(std::string_view value, int base = 10);
std::optional<double> parse_number(std::string_view value);

// Runs of digits compare as numbers: node8 comes before node66, and 2.9 before 2.10.
bool natural_less(std::string_view left, std::string_view right);
// "; did you mean 'x'?" for the closest candidate, or nothing when none is close.
std::string did_you_mean(std::string_view word, const Strings& candidates);
// Spells out control characters, so that foreign text cannot move the cursor or forge a line.
std::string printable(std::string_view value);
std::string shell_quote(std::string_view value);
std::string error_text(int error_number);

}  // namespace gpulaunch
