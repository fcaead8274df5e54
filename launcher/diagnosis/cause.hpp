// From a failure and what every rank was doing, to the cause. No I/O, so any failure can be replayed.
#pragma once

#include "launcher/model/evidence.hpp"
#include "launcher/model/failure.hpp"
#include "launcher/model/finding.hpp"

namespace gpulaunch {

// Whether the ranks' collectives could say more than the failure does.
bool needs_collectives(const Failure& failure);
// A worker's own error explains itself. Where it only lost contact, or the job hung, this finds whom it waited for.
Failure find_cause(Failure failure, const JobEvidence& evidence);

// The first warning or ignored error that is about what failed, when the script is not to blame. Otherwise null.
const Finding* fitting_finding(const Failure& failure, const Findings& findings);

// Counts a failure under an earlier one with the same cause, or adds it.
void remember_failure(std::vector<RepeatedFailure>& failures, Failure failure, int attempt);

}  // namespace gpulaunch
