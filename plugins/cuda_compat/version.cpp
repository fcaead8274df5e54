#include "plugins/cuda_compat/version.hpp"

#include <map>

#include "launcher/sdk/values.hpp"

namespace gpulaunch::cuda_compat {
namespace {

std::string_view take_while(std::string_view& source, std::string_view characters) {
  const auto taken = source.substr(0, source.find_first_not_of(characters));
  source.remove_prefix(taken.size());
  return taken;
}

constexpr std::string_view decimal_digits = "0123456789";

std::optional<bool> meets(const Version& version, std::string_view clause) {
  const auto relation = take_while(clause, "<>=!");
  clause = trim(clause);
  if (clause == "*" && relation.empty()) return true;
  const bool any_ending = clause.ends_with(".*");
  const auto bound = Version::parse(clause.substr(0, clause.size() - (any_ending ? 2 : 0)));
  if (!bound) return std::nullopt;
  const auto fixed = std::min<std::ptrdiff_t>(std::ranges::count(clause, '.'), std::ssize(version.release));
  const bool equal = any_ending
                         ? std::equal(version.release.begin(), version.release.begin() + fixed, bound->release.begin())
                         : version == *bound;
  if (relation == "==" || relation.empty()) return equal;
  if (relation == "!=") return !equal;
  if (relation == ">=") return version >= *bound;
  if (relation == "<=") return version <= *bound;
  if (relation == ">") return version > *bound;
  if (relation == "<") return version < *bound;
  return std::nullopt;
}

}  // namespace

std::optional<Version> Version::parse(std::string_view source) {
  const auto folded = lower(trim(source.substr(0, source.find('+'))));
  std::string_view rest = folded;
  take_while(rest, "v");
  const auto numbers = split_list(take_while(rest, "0123456789."), '.');
  Version version;
  for (std::size_t i = 0; i < std::min(numbers.size(), version.release.size()); ++i)
    version.release[i] = parse_integer(numbers[i]).value_or(0);
  take_while(rest, "-_");
  static const std::map<std::string_view, int> stages{{"", 0},      {"dev", -4}, {"a", -3},  {"alpha", -3}, {"b", -2},
                                                      {"beta", -2}, {"c", -1},   {"rc", -1}, {"post", 1}};
  const auto stage = stages.find(take_while(rest, "abcdefghijklmnopqrstuvwxyz"));
  if (numbers.empty() || stage == stages.end() || (stage->second == 0 && !rest.empty())) return std::nullopt;
  version.stage = stage->second;
  version.stage_number = parse_integer(take_while(rest, decimal_digits)).value_or(0);
  return version;
}

std::optional<bool> is_in_range(const Version& version, std::string_view range) {
  const auto answers =
      collect(split_list(range, ','), [&](const std::string& clause) { return meets(version, clause); });
  if (answers.empty() || has(answers, std::nullopt)) return std::nullopt;
  return !has(answers, false);
}

}  // namespace gpulaunch::cuda_compat
