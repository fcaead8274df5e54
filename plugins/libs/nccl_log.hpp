// NCCL has no call that says which transport it chose, so we read its log.
#pragma once

#include <string>
#include <string_view>

#include "launcher/sdk/values.hpp"

namespace gpulaunch {

struct NcclChoices {
  std::string network;  // named even when no connection uses it
  Strings transports;   // of real connections: "P2P", "SHM", "NET/Socket", "NET/IB/GDRDMA"
  std::string bootstrap_interface;
  Strings socket_interfaces;
  Strings rdma_ports;
  std::string provider;  // libfabric's, under the OFI plugin
  std::string first_warning;
};
GPULAUNCH_JSON(NcclChoices, network, transports, bootstrap_interface, socket_interfaces, rdma_ports, provider,
               first_warning)

// Adds to what other ranks' logs have shown.
void read_nccl_log(std::string_view log, NcclChoices& choices);
// The last few of one rank's, in order and whole. NCCL carries on after some, so the first is often not the cause.
Strings read_nccl_warnings(std::string_view log);

}  // namespace gpulaunch
