// The Python program that has started this job, and waits for its results.
#pragma once

#include "launcher/base/async.hpp"
#include "launcher/base/files.hpp"
#include "launcher/report/launch_state.hpp"

namespace gpulaunch {

struct CallerSetup {
  bool awaits_every_rank = false;  // and not this node's alone
  // Over ssh, where its directory cannot be seen
  std::string files;
  std::string mark;  // on our stdout, between the job's output and the files that go back
};

class Caller {
 public:
  // Unpacks what came over ssh, and points `env` to it.
  Caller(Loop& loop, CallerSetup setup, const fs::path& scratch, Environment& env);

  // After all other output. Of the nodes that one caller waits for, one reports.
  Async<> answer(LaunchState state, bool reports);

 private:
  Loop& loop_;
  CallerSetup setup_;
  fs::path directory_;  // empty when nobody waits
};

}  // namespace gpulaunch
