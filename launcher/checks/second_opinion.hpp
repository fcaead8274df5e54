// Probes only raise suspicions. What the job's own stack must try, and what follows from it, is decided here. No I/O.
#pragma once

#include <map>
#include <variant>

#include "launcher/checks/payloads.hpp"
#include "launcher/model/opinion.hpp"

namespace gpulaunch {

struct OpinionTerms {
  SetupDifferences differences;
  bool script_steers_nccl = false;
  bool require_rdma = false;
  double timeout = 0;  // a probe's
};

struct OpinionRequest {
  Setup setup = Setup::ours;
  Timeouts timeouts;
};

struct Ruling {
  enum class Kind {
    passed,
    untestable,  // the script sets NCCL up for itself, or the stack could not be asked
    failed,
  };
  Kind kind = Kind::passed;
  Setup setup = Setup::ours;
  std::string why;
};

class SecondOpinion {
 public:
  explicit SecondOpinion(OpinionTerms terms) : terms_(std::move(terms)) {}

  // Whether a downgrade is worth trying even though no check has failed.
  [[nodiscard]] bool compares() const { return terms_.differences.only_if == OnlyIf::better; }
  [[nodiscard]] const Strings& downgrades() const { return terms_.differences.downgrades; }
  // The same ruling again, once there is one.
  [[nodiscard]] std::variant<OpinionRequest, Ruling> next() const;
  void hear(Setup setup, Opinion opinion, double seconds);
  [[nodiscard]] const std::map<Setup, Opinion>& heard() const { return heard_; }
  [[nodiscard]] OpinionRequest request(Setup setup) const;

 private:
  [[nodiscard]] bool can_try(Setup setup) const;
  [[nodiscard]] bool passes(Setup setup) const { return heard_.contains(setup) && heard_.at(setup).passed(); }
  [[nodiscard]] Ruling rule_for(Setup setup) const;
  [[nodiscard]] Ruling rule_on_failure() const;

  OpinionTerms terms_;
  std::map<Setup, Opinion> heard_;
  std::optional<double> seconds_to_pass_;
};

// The job's opinion, from those of its nodes. Their problems already name them.
Opinion combine(const std::vector<Opinion>& nodes);
// Whether giving something up is worth it: the job works without it, and fails or is clearly slower with it.
bool is_better_without(const Opinion& without, const Opinion& with);
// Confirms the suspicions, or lowers them to notes and one warning, which it returns.
std::optional<Finding> apply_ruling(const Ruling& ruling, Findings& findings);

}  // namespace gpulaunch
