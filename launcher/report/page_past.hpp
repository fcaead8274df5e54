// A job's page holds its own past, for whoever writes it next: after a requeue, or in place of a lost node. No I/O.
#pragma once

#include "launcher/report/timeline.hpp"

namespace gpulaunch {

// Which run of which job.
struct PageOwner {
  std::uint64_t instance = 0;  // 0 until the job has formed
  std::string slurm_job;
  std::int64_t requeues = 0;

  [[nodiscard]] bool follows(const PageOwner& earlier) const;
};
GPULAUNCH_JSON(PageOwner, instance, slurm_job, requeues)

struct PagePast {
  PageOwner owner;
  double written = 0;
  Timeline timeline;  // without the ranks' lateness, as other hosts may have those ranks now
};

// An HTML comment.
std::string encode_past(const PageOwner& owner, const Timeline& timeline, double now);
// Nothing for any other file.
std::optional<PagePast> read_past(std::string_view page);
// Puts the past in front, and drops what that already has.
void continue_from(PagePast past, const PageOwner& owner, Timeline& timeline);

}  // namespace gpulaunch
