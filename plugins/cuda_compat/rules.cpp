#include "plugins/cuda_compat/rules.hpp"

#include "configs/incompatibilities.hpp"
#include "launcher/sdk/data_file.hpp"
#include "launcher/sdk/values.hpp"
#include "plugins/cuda_compat/version.hpp"

namespace gpulaunch::cuda_compat {
namespace {

Rule read_rule(DataTable& table) {
  Rule rule;
  rule.name = lower(table.word("name"));
  table.require(is_variable_name(replace_all(rule.name, "-", "_")), "name", "takes a word of letters, digits, _ and -");
  const auto severity = lower(table.word("severity"));
  table.require(has(Strings{"", "error", "warning", "note"}, severity), "severity", "takes error, warning or note");
  rule.severity = enum_named<Severity>(severity).value_or(Severity::warning);
  rule.message = table.word("message");
  table.require(!rule.message.empty(), "message", "takes the text that says what goes wrong");
  rule.fix = table.word("fix");
  rule.packages = table.lists("packages");
  for (const auto& [package, ranges] : rule.packages) {
    for (const auto& range : ranges)
      table.require(is_in_range({}, range).has_value(), "packages",
                    text("has '{}' for {}, which is not a range such as >=2.6,<2.10", range, package));
  }
  rule.versions_differ = table.words("versions_differ");
  table.require(!rule.packages.empty() || !rule.versions_differ.empty(), "packages",
                "takes the packages and their ranges");
  table.each("file", [&](DataTable& file) {
    rule.file = file.word("path");
    rule.file_has = file.word("has");
    rule.file_lacks = file.word("lacks");
    file.require(!rule.file.empty(), "path", "takes a path from site-packages");
  });
  return rule;
}

bool is_in_any_range(const Package& package, const Strings& ranges) {
  const auto version = Version::parse(package.version);
  return version && std::ranges::any_of(
                        ranges, [&](const std::string& range) { return is_in_range(*version, range).value_or(false); });
}

bool source_clears_it(const Rule& rule, const PythonEnvironment& python) {
  for (const auto& root : rule.file.empty() ? Strings() : python.search_path) {
    if (const auto source = read_file(fs::path(root) / rule.file))
      return !contains(*source, rule.file_has) || (!rule.file_lacks.empty() && contains(*source, rule.file_lacks));
  }
  return false;
}

// The packages that make it hold; none when it does not.
Strings offenders(const Rule& rule, const Installed& installed) {
  Strings labels;
  for (const auto& [names, ranges] : rule.packages) {
    const auto* package = installed.find(names);
    if (package == nullptr || !is_in_any_range(*package, ranges)) return {};
    labels.push_back(package->label());
  }
  std::vector<std::optional<Version>> versions;
  for (const auto& names : rule.versions_differ) {
    const auto* package = installed.find(names);
    if (package == nullptr || package->version.empty()) continue;
    add_once(versions, Version::parse(package->version));
    add_once(labels, package->label());
  }
  return rule.versions_differ.empty() || versions.size() > 1 ? labels : Strings();
}

}  // namespace

std::vector<Rule> load_rules(const JobInfo& job) {
  std::vector<Rule> rules;
  const auto add_unless = [&](const std::vector<Rule>& replacements) {
    return [&rules, replacements](DataTable& root) {
      root.each("rule", [&](DataTable& table) {
        auto rule = read_rule(table);
        if (find_by(replacements, &Rule::name, rule.name) == nullptr) rules.push_back(std::move(rule));
      });
    };
  };
  read_data_directory(fs::path(job.site_dir) / "incompatibilities", add_unless({}));
  for (auto& rule : rules) rule.is_sites = true;
  const auto add_built_in = add_unless(rules);
  for (const auto& [name, source] : embedded::incompatibilities()) read_data(source, name, add_built_in);
  return rules;
}

Findings apply_rules(const std::vector<Rule>& rules, const Installed& installed, const PythonEnvironment& python) {
  Findings findings;
  for (const auto& rule : rules) {
    const auto labels = offenders(rule, installed);
    if (labels.empty() || source_clears_it(rule, python)) continue;
    findings.push_back({text("cuda_compat.incompatible.{}", rule.name), rule.severity,
                        text("{}: {}", join(labels, " with "), rule.message), rule.fix});
    if (rule.is_sites) findings.back() = proven(findings.back());
  }
  return findings;
}

}  // namespace gpulaunch::cuda_compat
