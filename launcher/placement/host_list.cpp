#include "launcher/placement/host_list.hpp"

#include <algorithm>
#include <map>

#include "launcher/base/ranges.hpp"
#include "launcher/base/status.hpp"

namespace gpulaunch {
namespace {

constexpr std::size_t max_host_item = 300;
constexpr int max_slots = 4096;

[[noreturn]] void refuse_hosts(const std::string& place, const std::string& problem) {
  throw UsageError(text("{}: {}", place, problem));
}

void check_host_count(std::size_t count, const std::string& place) {
  if (count > max_listed_hosts) refuse_hosts(place, text("a list has at most {} hosts", max_listed_hosts));
}

Strings split_outside_brackets(std::string_view list) {
  Strings items(1);
  bool inside = false;
  for (const char letter : list) {
    inside = letter == '[' || (inside && letter != ']');
    if (!inside && (letter == ',' || letter == ' ' || letter == '\n')) {
      items.emplace_back();
    } else {
      items.back() += letter;
    }
  }
  std::erase(items, "");
  return items;
}

Strings expand_ranges(const std::string& ranges, const std::string& place) {
  Strings numbers;
  for (const auto& range : split_list(ranges, ',')) {
    const auto dash = range.find('-');
    const auto from = range.substr(0, dash);
    const auto first = parse_integer(from);
    const auto last = dash == std::string::npos ? first : parse_integer(range.substr(dash + 1));
    if (!first || !last || *last < *first || *last > INT32_MAX || from.size() > 10)
      refuse_hosts(place, text("'[{}]' is not a range such as [01-04,7]", ranges.substr(0, max_host_item)));
    check_host_count(numbers.size() + (*last - *first) + 1, place);
    for (auto number = *first; number <= *last; ++number) numbers.push_back(text("{:0{}}", number, from.size()));
  }
  if (numbers.empty()) refuse_hosts(place, "a range is empty");
  return numbers;
}

Strings expand_item(std::string_view item, const std::string& place) {
  Strings names(1);
  while (!item.empty()) {
    const auto open = std::min(item.find('['), item.size());
    const auto close = open == 0 ? item.find(']') : open - 1;
    if (close == std::string_view::npos) refuse_hosts(place, "a '[' is not closed");
    const auto endings = open == 0 ? expand_ranges(std::string(item.substr(1, close - 1)), place)
                                   : Strings(1, std::string(item.substr(0, open)));
    check_host_count(names.size() * endings.size(), place);
    if (names.back().size() + endings.back().size() > max_host_item) refuse_hosts(place, "a host's name is too long");
    Strings longer;
    for (const auto& name : names) {
      for (const auto& ending : endings) longer.push_back(name + ending);
    }
    names = std::move(longer);
    item.remove_prefix(close + 1);
  }
  return names;
}

int to_slots(const std::string& number, const std::string& place) {
  const auto slots = parse_integer(number);
  if (!slots || *slots < 1 || *slots > max_slots)
    refuse_hosts(place, text("'{}' is not a number of slots from 1 to {}", number, max_slots));
  return static_cast<int>(*slots);
}

// One that starts with a dash would be an option to ssh.
bool is_host_name(const std::string& name) {
  const auto is_allowed = [](unsigned char letter) {
    return std::isalnum(letter) != 0 || contains("-._@:%", std::string(1, static_cast<char>(letter)));
  };
  return !name.empty() && name.front() != '-' && name.back() != '.' && std::ranges::all_of(name, is_allowed);
}

class HostCollector {
 public:
  void add(std::string_view list, std::optional<int> slots, const std::string& place) {
    for (auto name : expand_host_list(list, place)) {
      auto own_slots = slots;
      // An IPv6 address has more.
      if (std::ranges::count(name, ':') == 1) {
        own_slots = to_slots(name.substr(name.find(':') + 1), place);
        name.erase(name.find(':'));
      }
      if (name.ends_with('.')) name.pop_back();
      if (!is_host_name(name)) refuse_hosts(place, text("'{}' is not a host's name", name));
      const auto [known, is_new] = places_.emplace(lower(name), hosts_.size());
      if (is_new) hosts_.push_back({name});
      auto& total = hosts_[known->second].slots;
      if (own_slots) total = std::min(total.value_or(0) + *own_slots, max_slots);
      check_host_count(++mentions_ / 16, place);
      check_host_count(hosts_.size(), place);
    }
  }

  std::vector<ListedHost> take(const std::string& place) {
    if (hosts_.empty()) refuse_hosts(place, "no host is listed");
    return std::move(hosts_);
  }

 private:
  std::vector<ListedHost> hosts_;
  std::map<std::string, std::size_t> places_;
  std::size_t mentions_ = 0;  // PBS lists a host once for each processor
};

}  // namespace

Strings expand_host_list(std::string_view list, const std::string& place) {
  Strings hosts;
  for (const auto& item : split_outside_brackets(list)) {
    append(hosts, expand_item(item, place));
    check_host_count(hosts.size(), place);
  }
  return hosts;
}

std::vector<ListedHost> parse_hosts(std::string_view list, const std::string& place) {
  HostCollector hosts;
  hosts.add(list, std::nullopt, place);
  return hosts.take(place);
}

std::vector<FileLine> lines_of_list(std::string_view content, const std::string& path) {
  if (contains(content, std::string(1, '\0'))) refuse_hosts(path, "this is not plain text. Save it as UTF-8");
  if (content.starts_with("\xEF\xBB\xBF")) content.remove_prefix(3);
  std::vector<FileLine> lines;
  int number = 0;
  for (const auto& line : split(replace_all(replace_all(content, "\r\n", "\n"), "\r", "\n"), '\n')) {
    auto words = replace_all(trim(line.substr(0, line.find('#'))), "\t", " ");
    ++number;
    if (!words.empty()) lines.push_back({text("{}:{}", path, number), std::move(words)});
  }
  return lines;
}

std::vector<ListedHost> parse_host_file(std::string_view content, const std::string& path) {
  HostCollector hosts;
  for (const auto& [place, line] : lines_of_list(content, path)) {
    const auto words = split_list(replace_all(line, "=", " = "), ' ');
    std::optional<int> slots;
    for (std::size_t at = 1; at < words.size(); at += 3) {
      const auto key = lower(words[at]);
      if (at + 2 >= words.size() || words[at + 1] != "=" || !has(Strings{"slots", "max_slots", "max-slots"}, key))
        refuse_hosts(place, text("after the host comes slots=N, and not '{}'", words[at]));
      if (key == "slots") slots = to_slots(words[at + 2], place);
    }
    hosts.add(words.front(), slots, place);
  }
  return hosts.take(path);
}

}  // namespace gpulaunch
