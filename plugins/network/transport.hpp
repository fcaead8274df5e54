// One transport for the whole job, since nodes that each choose their own hang. No I/O.
#pragma once

#include "plugins/network/rails.hpp"

namespace gpulaunch::network {

enum class Carrier {
  left_to_nccl,  // there is no RDMA to choose, or the job is on one machine and has none
  undecided,     // there may be, and the test could not tell
  sockets,       // some node would take RDMA, and must not
  verbs,
  vendor,  // a platform's own, without verbs
};
GPULAUNCH_JSON_ENUM(Carrier, "left_to_nccl", "undecided", "sockets", "verbs", "vendor")

struct TransportPlan {
  Carrier carrier = Carrier::left_to_nccl;
  std::string nccl_net;       // NCCL's name for it
  bool nodes_differ = false;  // left alone, some would choose another
  bool uses_platform_transport = false;
  bool across_hosts = false;
  bool expects_rdma = false;  // also where the test could not tell
  std::string why;
};
GPULAUNCH_JSON(TransportPlan, carrier, nccl_net, nodes_differ, uses_platform_transport, across_hosts, expects_rdma, why)

struct ChosenPort {
  std::string name;
  std::optional<Gid> gid;
};
GPULAUNCH_JSON(ChosenPort, name, gid)

struct HostPorts {
  std::vector<ChosenPort> used;
  std::map<std::string, std::string> left_out;
};
GPULAUNCH_JSON(HostPorts, used, left_out)

struct TransportChoice {
  TransportPlan plan;
  std::vector<HostPorts> ports;  // by host
  std::string link_layer;
  bool proven = false;
  Findings findings;
};

struct TransportQuestion {
  const std::vector<Host>& hosts;
  const JobInfo& job;
  bool needs_nccl = false;
  Rounds rounds;  // of verbs transfers; none when nothing can be measured
};

// Whether the job would use verbs ports, if they work.
bool wants_verbs(const std::vector<Host>& hosts);
TransportChoice choose_transport(const TransportQuestion& question);

}  // namespace gpulaunch::network
