#include "launcher/model/finding.hpp"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "launcher/base/ranges.hpp"

namespace gpulaunch {
namespace {

constexpr int most_per_id = 16;
constexpr std::size_t most_findings = 200;

}  // namespace

void FindingPolicy::apply(Findings& findings) const {
  for (auto& finding : findings) {
    if (has(ignored, finding.id)) finding.ignored = true;
    if (checks_off && finding.severity == Severity::error) finding.severity = Severity::warning;
  }
}

bool FindingPolicy::is_fatal(const Finding& finding) const {
  return !finding.ignored && (finding.severity == Severity::error || (strict && finding.severity == Severity::warning));
}

Findings condense(Findings findings) {
  std::ranges::stable_sort(findings, {},
                           [](const Finding& finding) { return std::pair(finding.ignored, finding.severity); });
  Findings kept;
  std::set<std::tuple<std::string, std::string, std::string>> seen;
  std::map<std::string, int> counts;
  std::map<std::string, std::size_t> last_kept;
  for (auto& finding : findings) {
    if (!seen.emplace(finding.id, finding.node, finding.message).second) continue;
    if (++counts[finding.id] > most_per_id || kept.size() >= most_findings) continue;
    last_kept[finding.id] = kept.size();
    kept.push_back(std::move(finding));
  }
  for (const auto& [id, index] : last_kept) {
    if (const int more = counts[id] - most_per_id; more > 0)
      kept[index].message += text(" (and {} more like it)", more);
  }
  return kept;
}

}  // namespace gpulaunch
