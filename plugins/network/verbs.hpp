// Real RDMA through the job's own libibverbs. The functions need a process of their own: see isolated.hpp.
#pragma once

#include <map>

#include "launcher/sdk/plugin.hpp"

namespace gpulaunch::network {

inline constexpr const char* verbs_soname = "libibverbs.so.1";

struct Hindrance {
  std::string cause;  // empty for none
  std::string cure;
};
GPULAUNCH_JSON(Hindrance, cause, cure)

Hindrance missing_verbs_library(const std::string& detail);

struct VerbsSurvey {
  Hindrance library;
  std::map<std::string, Hindrance> unopened;      // by device
  std::map<std::string, Hindrance> unregistered;  // opens, and cannot pin memory
};
GPULAUNCH_JSON(VerbsSurvey, library, unopened, unregistered)

VerbsSurvey survey_verbs(const Strings& devices, const Limits& limits);

// A port with one of its addresses.
struct VerbsEndpoint {
  std::string device;
  int port = 1;
  int gid_index = 0;
};
GPULAUNCH_SPARSE_JSON(VerbsEndpoint, device, port, gid_index)

// The places of a sender's endpoint and of a receiver's, each in its own host's list.
using EndpointPairs = std::vector<std::pair<int, int>>;

struct VerbsTask {
  std::vector<VerbsEndpoint> endpoints;
  EndpointPairs outgoing;  // to the next host of the ring
  EndpointPairs incoming;  // from the previous one
  double seconds = 0;
  // The switches' policy, as NCCL is told it.
  int pkey_index = 0;
  int service_level = 0;
  int traffic_class = 0;
};
GPULAUNCH_JSON(VerbsTask, endpoints, outgoing, incoming, seconds, pkey_index, service_level, traffic_class)

enum class Arrival { none, whole, damaged };
GPULAUNCH_JSON_ENUM(Arrival, "none", "whole", "damaged")

// The receiver's word decides whether a pair works. The sender's only says why not.
struct VerbsResult {
  std::vector<Arrival> incoming;
  Strings outgoing;
};
GPULAUNCH_JSON(VerbsResult, incoming, outgoing)

// An RDMA write over a reliable connection for each pair. Nothing when a node of the ring did not take part. Throws
// for a fault on this node, which says nothing of the fabric.
std::optional<VerbsResult> transfer_over_verbs(const VerbsTask& task, const Exchange& exchange);

}  // namespace gpulaunch::network
