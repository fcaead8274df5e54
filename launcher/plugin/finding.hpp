#pragma once

#include <string>
#include <vector>

#include "launcher/base/json.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {

enum class Severity { error, warning, note, skipped };
GPULAUNCH_JSON_ENUM(Severity, "error", "warning", "note", "skipped")

struct Finding {
  std::string id;
  Severity severity = Severity::warning;
  std::string message;
  std::string fix;
  std::string node;  // empty for the whole job
  bool ignored = false;
};
GPULAUNCH_JSON(Finding, id, severity, message, fix, node, ignored)

using Findings = std::vector<Finding>;

// Which findings stop a launch.
struct FindingPolicy {
  bool strict = false;
  bool checks_off = false;
  Strings ignored;

  // Marks the ignored ones, and lowers errors to warnings when the checks are off.
  void apply(Findings& findings) const;
  [[nodiscard]] bool is_fatal(const Finding& finding) const;
};

// The worst first, without repeats, and few enough to send to every node: a finding on many nodes is kept for some,
// with a count of the rest.
Findings condense(Findings findings);

}  // namespace gpulaunch
