#include "launcher/cli/values.hpp"

#include <climits>
#include <csignal>

#include "launcher/base/address.hpp"
#include "launcher/base/durations.hpp"
#include "launcher/base/ranges.hpp"
#include "launcher/base/signals.hpp"
#include "launcher/base/status.hpp"

namespace gpulaunch {
namespace {

Given part_of(const Given& given, std::string value) { return {std::move(value), given.place, given.source}; }

std::string suspect_the_shell(const Given& given) {
  const auto& value = given.value;
  if (given.source != Source::flag) return "";
  if (value.empty() || (value.starts_with(':') && !value.starts_with("::")) || value.ends_with(':') ||
      value.ends_with('='))
    return ". A shell variable is probably unset";
  if (trim(value).empty()) return text(". {}", cut_off_command_hint);
  if (value.ends_with(".py")) return ". That looks like the script, so a shell variable before it is probably unset";
  return contains(value, "$") ? ". No shell expanded that variable" : "";
}

}  // namespace

void reject(const Given& given, const std::string& problem) {
  throw UsageError(text("{}: {}{}", given.place, problem, suspect_the_shell(given)));
}

int to_integer(const Given& given, int least, int most) {
  const auto number = parse_integer(trim(given.value));
  if (!number || *number < least || *number > most) {
    reject(given, text("'{}' is not a whole number from {}{}", given.value, least,
                       most == INT_MAX ? " up" : text(" to {}", most)));
  }
  return static_cast<int>(*number);
}

double to_duration(const Given& given, bool may_be_zero) {
  const auto seconds = parse_duration(trim(given.value));
  if (!seconds || *seconds < 0 || (*seconds == 0 && !may_be_zero)) {
    reject(given, text("'{}' is not a number of seconds{}, or a time such as 90m or 4:00:00", given.value,
                       may_be_zero ? "" : " above 0"));
  }
  return *seconds;
}

int to_catchable_signal(const Given& given) {
  const auto word = upper(trim(given.value));
  const auto number = parse_integer(word);
  const auto name = number > 0 && number < NSIG ? signal_name(static_cast<int>(number.value_or(0))) : word;
  const auto signal = signal_number(name.starts_with("SIG") ? name : "SIG" + name);
  if (!signal) reject(given, text("'{}' is not a signal, such as TERM or USR1", given.value));
  if (has(std::array{SIGKILL, SIGSTOP, SIGCONT, SIGCHLD}, *signal))
    reject(given, text("a script cannot save on {}", signal_name(*signal)));
  return *signal;
}

bool to_switch(const Given& given) {
  const auto word = lower(trim(given.value));
  if (const auto number = parse_integer(word)) return *number != 0;
  if (has(Strings{"true", "t", "yes", "y", "on"}, word)) return true;
  if (has(Strings{"false", "f", "no", "n", "off"}, word)) return false;
  reject(given, text("'{}' is not one of 1, 0, true, false", given.value));
}

std::string to_choice(const Given& given, const Strings& choices) {
  auto word = lower(trim(given.value));
  if (!has(choices, word)) {
    reject(given, text("'{}' is not one of {}{}", given.value, join(choices, ", "), did_you_mean(word, choices)));
  }
  return word;
}

std::set<int> to_ranks(const Given& given) {
  std::set<int> ranks;
  for (const auto& item : split_list(given.value, ',')) ranks.insert(to_integer(part_of(given, item), 0, INT_MAX));
  return ranks;
}

NodeCount to_node_count(const Given& given) {
  const auto parts = split(given.value, ':');
  if (parts.empty() || parts.size() > 2) reject(given, text("'{}' is not N or MIN:MAX", given.value));
  const NodeCount count{to_integer(part_of(given, parts.front()), 1, max_nodes_in_job),
                        to_integer(part_of(given, parts.back()), 1, max_nodes_in_job)};
  if (count.min > count.max) reject(given, text("in '{}' the minimum is above the maximum", given.value));
  return count;
}

HostPort to_host_port(const Given& given) {
  const std::string value(trim(given.value));
  if (IpAddress::parse(value)) return {value};
  const bool bracketed = value.starts_with('[') && contains(value, "]");
  const auto host_end = bracketed ? value.find(']') + 1 : std::min(value.find(':'), value.size());
  const auto host = bracketed ? value.substr(1, host_end - 2) : value.substr(0, host_end);
  const auto rest = value.substr(host_end);
  const bool name = !host.empty() && std::ranges::all_of(host, [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_';
  });
  if (!(bracketed ? IpAddress::parse(host).has_value() : name) ||
      (!rest.empty() && (rest.front() != ':' || contains(rest, "/")))) {
    reject(given, text("'{}' is not HOST, HOST:PORT or [IPV6]:PORT", given.value));
  }
  if (rest.empty()) return {host};
  return {host, to_integer(part_of(given, rest.substr(1)), 0, UINT16_MAX)};
}

StreamChoice to_stream_choice(const Given& given) {
  if (!contains(given.value, ":")) return {to_integer(given, 0, 3)};
  StreamChoice choice;
  for (const auto& item : split_list(given.value, ',')) {
    const auto parts = split(item, ':');
    if (parts.size() != 2) reject(given, text("'{}' is not LOCAL_RANK:STREAMS, as in 0:3", item));
    choice.by_local_rank[to_integer(part_of(given, parts[0]), 0, INT_MAX)] = to_integer(part_of(given, parts[1]), 0, 3);
  }
  return choice;
}

Strings to_filters(const Given& given) {
  // No argument or variable can hold a NUL.
  const std::string_view held_comma("\0", 1);
  return collect(split(replace_all(given.value, ",,", held_comma), ','),
                 [&](const std::string& filter) { return replace_all(filter, held_comma, ","); });
}

}  // namespace gpulaunch
