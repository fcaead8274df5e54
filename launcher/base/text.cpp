#include "launcher/base/text.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <numeric>
#include <system_error>

namespace gpulaunch {
namespace {

bool is_digit(char c) { return c >= '0' && c <= '9'; }

std::string_view take_digits(std::string_view& value) {
  auto digits = value.substr(0, value.find_first_not_of("0123456789"));
  value.remove_prefix(digits.size());
  digits.remove_prefix(std::min(digits.find_first_not_of('0'), digits.size()));
  return digits;
}

// Insertions, deletions, replacements and swaps of neighbours each cost one.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> before_last(b.size() + 1);
  std::vector<std::size_t> last(b.size() + 1);
  std::iota(last.begin(), last.end(), 0);
  for (std::size_t i = 1; i <= a.size(); ++i) {
    std::vector<std::size_t> row(b.size() + 1, i);
    for (std::size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({last[j] + 1, row[j - 1] + 1, last[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], before_last[j - 2] + 1);
      }
    }
    before_last = std::move(last);
    last = std::move(row);
  }
  return last.back();
}

}  // namespace

std::string_view trim(std::string_view value) {
  constexpr std::string_view blanks = " \t\r\n";
  value.remove_prefix(std::min(value.find_first_not_of(blanks), value.size()));
  return value.substr(0, value.find_last_not_of(blanks) + 1);
}

std::string lower(std::string_view value) {
  std::string result(value);
  std::ranges::transform(result, result.begin(), [](unsigned char c) { return std::tolower(c); });
  return result;
}

std::string upper(std::string_view value) {
  std::string result(value);
  std::ranges::transform(result, result.begin(), [](unsigned char c) { return std::toupper(c); });
  return result;
}

std::string replace_all(std::string_view value, std::string_view from, std::string_view to) {
  std::string result;
  for (auto at = value.find(from); at != std::string_view::npos; at = value.find(from)) {
    result.append(value.substr(0, at)).append(to);
    value.remove_prefix(at + from.size());
  }
  return result.append(value);
}

Strings split(std::string_view value, char separator) {
  Strings fields;
  if (value.empty()) return fields;
  for (auto at = value.find(separator); at != std::string_view::npos; at = value.find(separator)) {
    fields.emplace_back(value.substr(0, at));
    value.remove_prefix(at + 1);
  }
  fields.emplace_back(value);
  return fields;
}

Strings split_list(std::string_view value, char separator) {
  Strings items;
  for (const auto& field : split(value, separator)) {
    if (const auto item = trim(field); !item.empty()) items.emplace_back(item);
  }
  return items;
}

std::string join(const Strings& parts, std::string_view separator) {
  std::string result;
  for (const auto& part : parts) {
    if (&part != parts.data()) result += separator;
    result += part;
  }
  return result;
}

std::string abbreviate(const Strings& names, std::size_t most) {
  if (names.size() <= most) return join(names, ", ");
  const Strings shown(names.begin(), names.begin() + static_cast<std::ptrdiff_t>(most));
  return text("{} and {} more", join(shown, ", "), names.size() - most);
}

std::string counted(std::int64_t count, std::string_view noun) {
  return text("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string describe_rate(double bits_per_second) {
  return bits_per_second < 1e9 ? text("{:.0f} Mb/s", bits_per_second / 1e6)
                               : text("{:.1f} Gb/s", bits_per_second / 1e9);
}

std::string last_lines(std::string_view value, std::size_t count) {
  value = value.substr(0, value.find_last_not_of(" \t\r\n") + 1);
  for (std::size_t at = value.size(); at > 0; --at) {
    if (value[at - 1] == '\n' && --count == 0) return std::string(value.substr(at));
  }
  return std::string(value);
}

std::optional<std::int64_t> parse_integer(std::string_view value, int base) {
  std::int64_t number = 0;
  const auto [end, error] = std::from_chars(value.begin(), value.end(), number, base);
  if (error != std::errc() || end != value.end()) return std::nullopt;
  return number;
}

std::optional<double> parse_number(std::string_view value) {
  double number = 0;
  const auto [end, error] = std::from_chars(value.begin(), value.end(), number);
  if (error != std::errc() || end != value.end() || !std::isfinite(number)) return std::nullopt;
  return number;
}

bool natural_less(std::string_view left, std::string_view right) {
  while (!left.empty() && !right.empty()) {
    if (is_digit(left.front()) && is_digit(right.front())) {
      const auto a = take_digits(left);
      const auto b = take_digits(right);
      if (a != b) return a.size() != b.size() ? a.size() < b.size() : a < b;
    } else if (left.front() != right.front()) {
      return left.front() < right.front();
    } else {
      left.remove_prefix(1);
      right.remove_prefix(1);
    }
  }
  return !right.empty();
}

std::string did_you_mean(std::string_view word, const Strings& candidates) {
  const auto typed = lower(word);
  const std::string* best = nullptr;
  std::size_t best_distance = std::max<std::size_t>(2, typed.size() / 3) + 1;
  for (const auto& candidate : candidates) {
    const auto known = lower(candidate);
    auto distance = edit_distance(typed, known);
    if (typed.size() >= 4 && known.starts_with(typed)) distance = std::min<std::size_t>(distance, 2);
    if (distance < best_distance) {
      best = &candidate;
      best_distance = distance;
    }
  }
  return best != nullptr ? text("; did you mean '{}'?", *best) : "";
}

std::string printable(std::string_view value) {
  std::string result;
  for (const char c : value) {
    const auto byte = static_cast<unsigned char>(c);
    if ((byte < 0x20 && c != '\t') || byte == 0x7f) {
      result += text("\\x{:02x}", static_cast<unsigned>(byte));
    } else {
      result += c;
    }
  }
  return result;
}

std::string shell_quote(std::string_view value) { return "'" + replace_all(value, "'", "'\\''") + "'"; }

std::string error_text(int error_number) { return std::generic_category().message(error_number); }

}  // namespace gpulaunch
