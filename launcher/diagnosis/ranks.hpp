// The evidence of many ranks: kept small, and put into words.
#pragma once

#include "launcher/model/evidence.hpp"

namespace gpulaunch {

// Whether it waits for other ranks, or has given up doing so.
bool waits_for_peers(const RankEvidence& rank);
// The flight recorder has no entry for that.
bool is_making_a_group(const RankEvidence& rank);
// The one that it waits in or gave up on, or else its last. Null without any.
const Collective* current_collective(const RankEvidence& rank);

// Merges ranks that are alike. Beyond `most` entries it drops ranks that wait, and beyond twice that any.
void add_evidence(std::vector<RankEvidence>& all, RankEvidence added, std::size_t most);

// "0-3, 7"
std::string describe_ranks(std::vector<int> ranks);
// "rank 2", "ranks 0-1"
std::string name_ranks(const std::vector<int>& ranks);
// "rank 2 on a", "ranks 0-1, the first on a"
std::string name_with_host(const std::vector<int>& ranks, const std::string& host);
// "nccl:all_reduce number 4 (1024 x Float)"
std::string describe_collective(const Collective& collective);
// "64 MiB", "1.4 GiB"
std::string describe_bytes(double bytes);
// "40 s", "3 h"
std::string describe_age(double seconds);
// One line: who, and what they were doing.
std::string describe_doing(const RankEvidence& rank);

}  // namespace gpulaunch
