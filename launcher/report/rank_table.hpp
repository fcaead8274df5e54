#pragma once

#include "launcher/model/activity.hpp"
#include "launcher/report/table.hpp"

namespace gpulaunch {

// With a heading. Of more than `most` ranks, those that stand out: stuck, slow or ended.
Rows rank_rows(std::vector<RankView> ranks, std::size_t most);
// "the NCCL profiler", and which ranks have which where they differ. Empty without ranks.
std::string describe_sources(const std::vector<RankView>& ranks);

}  // namespace gpulaunch
