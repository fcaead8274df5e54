// Which findings and failures are a host's fault, and not the job's. No I/O.
#pragma once

#include "launcher/model/failure.hpp"
#include "launcher/model/finding.hpp"

namespace gpulaunch {

struct HostFault {
  std::string host;
  std::string id;
  std::string message;
  bool is_proof = false;  // or else it must repeat
};
using HostFaults = std::vector<HostFault>;

HostFaults host_faults_in(const Findings& findings);
HostFaults host_faults_in(const Failure& failure);

// The faults that ended a job; none where its script or its set-up did. `findings` are those since its last start.
HostFaults hardware_behind(const std::optional<Failure>& failure, const Findings& findings);

}  // namespace gpulaunch
