// From a failure and what every rank was doing, to the cause. No I/O, so any failure can be replayed.
#pragma once

#include "launcher/model/evidence.hpp"
#include "launcher/model/failure.hpp"

namespace gpulaunch {

// Whether the ranks' collectives could say more than the failure does.
bool needs_collectives(const Failure& failure);
// A worker's own error explains itself. Where it only lost contact, or the job hung, this finds whom it waited for.
Failure find_cause(Failure failure, const JobEvidence& evidence);

// For a rank that is still running: a warning, when it waits for what will not come. Otherwise empty.
std::string describe_futile_wait(const RankEvidence& rank, int world_size);

// Counts a failure under an earlier one with the same cause, or adds it.
void remember_failure(std::vector<RepeatedFailure>& failures, Failure failure, int attempt);

}  // namespace gpulaunch
