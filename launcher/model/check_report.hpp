// What the checks of a job came to.
#pragma once

#include "launcher/model/finding.hpp"

namespace gpulaunch {

enum class Phase { choose, verify, audit };
GPULAUNCH_JSON_ENUM(Phase, "choose", "verify", "audit")

struct PluginSummary {
  std::string plugin;
  Phase phase = Phase::choose;
  std::string summary;
  Json details;
  double seconds = 0;  // that the phase took
};
GPULAUNCH_JSON(PluginSummary, plugin, phase, summary, details, seconds)

// Where workers find each other. An empty host is the server's, and port 0 is the server's.
struct Wiring {
  bool store_is_served = true;
  std::string master_host;
  int master_port = 0;
  std::string rank_zero_host;
  int jax_port = 0;
  std::string server_address;  // as nodes on other machines dialled it
};
GPULAUNCH_JSON(Wiring, store_is_served, master_host, master_port, rank_zero_host, jax_port, server_address)

// In the Verdict, for every node.
struct CheckReport {
  Findings findings;
  std::vector<PluginSummary> summaries;
  bool strict = false;
  bool checks_repeat = false;  // without some nodes
  bool earlier_checks_stand = false;
  Wiring wiring;
  std::optional<Finding> overruled;  // the suspicion despite which the job starts
};
GPULAUNCH_JSON(CheckReport, findings, summaries, strict, checks_repeat, earlier_checks_stand, wiring, overruled)

}  // namespace gpulaunch
