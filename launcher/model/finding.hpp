#pragma once

#include <string>
#include <vector>

#include "launcher/base/json.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch {

enum class Severity { error, warning, note, skipped };
GPULAUNCH_JSON_ENUM(Severity, "error", "warning", "note", "skipped")

// A suspicion stops nothing until the job's own stack has failed too.
enum class Certainty { proof, suspicion };
GPULAUNCH_JSON_ENUM(Certainty, "proof", "suspicion")

struct Finding {
  std::string id;
  Severity severity = Severity::warning;
  std::string message;
  std::string fix;
  std::string node;  // empty for the whole job
  // An error that does not say is a suspicion from a built-in plugin, and proof from any other.
  std::optional<Certainty> certainty;
  bool ignored = false;

  [[nodiscard]] bool is_suspicion() const { return certainty == Certainty::suspicion && !ignored; }
};
GPULAUNCH_JSON(Finding, id, severity, message, fix, node, certainty, ignored)

inline Finding proven(Finding finding) {
  finding.certainty = Certainty::proof;
  return finding;
}

inline Finding suspected(Finding finding) {
  finding.certainty = Certainty::suspicion;
  return finding;
}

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
