// Why ranks waited for each other: the rules, in their order. No I/O.
#pragma once

#include "launcher/model/evidence.hpp"
#include "launcher/model/failure.hpp"

namespace gpulaunch {

// By the first rule that fits, or as unknown. The lines of evidence are left to the caller.
Diagnosis explain_wait(const Failure& failure, const JobEvidence& evidence);
// Nothing when the ranks agree.
std::optional<Diagnosis> compare_collectives(const Failure& failure, const JobEvidence& evidence);

// For a rank that is still running: a warning, when it waits for what will not come. Otherwise empty.
std::string describe_futile_wait(const RankEvidence& rank, int world_size);

}  // namespace gpulaunch
