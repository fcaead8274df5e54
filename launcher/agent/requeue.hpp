#pragma once

#include "launcher/report/reporter.hpp"
#include "launcher/slurm/controller.hpp"

namespace gpulaunch {

struct RequeueTerms {
  int most_requeues = 0;
  bool was_signalled = false;  // this node, by a signal that stops the job
  Strings bad_hosts;
};

// For a job that has ended: has Slurm run it again, if its ending and Slurm's own account of it call for that.
Async<> requeue_if_due(SlurmController& slurm, Reporter& reporter, RequeueTerms terms);

}  // namespace gpulaunch
