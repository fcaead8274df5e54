// From a formed job to what this node starts in one attempt.
#pragma once

#include "launcher/node/monitors.hpp"
#include "launcher/workers/worker_command.hpp"
#include "launcher/workers/workers.hpp"

namespace gpulaunch {

struct AttemptSetting {
  message::Assigned place;
  int attempt = 0;
  Wiring wiring;
  std::string dialled_address;  // of the server
  int server_port = 0;
  int nodes_on_machine = 1;
  bool answers_for_slurm = false;
};

struct Watching {
  fs::path scratch;  // a private directory; empty where none could be made
  bool measures_progress = false;
  bool checks_were_overruled = false;
};

WorkerContext worker_context(const Node& node, const AttemptSetting& setting);
std::vector<message::Surroundings> surroundings_of_workers(const Node& node, const Monitors& monitors, int first_rank);
// For --exec. Writes a file in `scratch` where the entrypoint needs one.
Command plan_hand_over(const WorkerContext& context, const fs::path& scratch);
AttemptPlan plan_attempt(const WorkerContext& context, const Node& node, const Watching& watching);

}  // namespace gpulaunch
