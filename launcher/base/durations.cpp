#include "launcher/base/durations.hpp"

#include <array>
#include <cmath>

#include "launcher/base/text.hpp"

namespace gpulaunch {
namespace {

constexpr std::string_view unit_letters = "dhms";
constexpr std::array<double, 4> unit_seconds{86400, 3600, 60, 1};

std::optional<double> parse_amount(std::string_view digits) {
  return digits.find_first_not_of("0123456789.") == std::string_view::npos ? parse_number(digits) : std::nullopt;
}

std::optional<double> parse_with_units(std::string_view words) {
  double seconds = 0;
  for (std::size_t unit = 0; unit < unit_letters.size(); ++unit) {
    const auto end = words.find(unit_letters[unit]);
    if (end == std::string_view::npos) continue;
    const auto amount = parse_amount(trim(words.substr(0, end)));
    if (!amount) return std::nullopt;
    seconds += *amount * unit_seconds.at(unit);
    words.remove_prefix(end + 1);
  }
  return words.empty() ? std::optional(seconds) : std::nullopt;
}

std::optional<double> parse_with_colons(std::string words) {
  const auto dash = words.find('-');
  const bool has_days = dash != std::string::npos;
  if (has_days && words.find(':') < dash) return std::nullopt;
  if (has_days) words[dash] = ':';
  const auto fields = split(words, ':');
  if (fields.size() > unit_seconds.size() - (has_days ? 0 : 1)) return std::nullopt;
  double seconds = 0;
  for (auto unit = has_days ? 0 : unit_seconds.size() - fields.size(); const auto& field : fields) {
    const auto amount = parse_amount(field);
    if (!amount) return std::nullopt;
    seconds += *amount * unit_seconds.at(unit++);
  }
  return seconds;
}

}  // namespace

std::optional<double> parse_duration(std::string_view words) {
  if (const auto seconds = parse_number(words); seconds || words.empty()) return seconds;
  return contains(words, ":") || contains(words, "-") ? parse_with_colons(std::string(words))
                                                      : parse_with_units(lower(words));
}

std::string describe_duration(double seconds) {
  if (seconds < 10) return text("{:g} s", std::round(10 * seconds) / 10);
  const auto whole = std::llround(seconds);
  return whole <= 120 ? text("{} s", whole) : text("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

}  // namespace gpulaunch
