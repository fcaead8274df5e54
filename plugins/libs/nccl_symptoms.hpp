// NCCL's messages about the fabric, and what is usually behind each.
#pragma once

#include <string>

#include "launcher/sdk/values.hpp"

namespace gpulaunch {

inline constexpr const char* memlock_cure =
    "raise it: docker run --ulimit memlock=-1, LimitMEMLOCK=infinity for containerd or slurmd, or IPC_LOCK for a pod "
    "that runs as root";
inline constexpr const char* shm_cure =
    "docker run --shm-size=16g, or in a pod, an emptyDir with `medium: Memory` at /dev/shm";
inline constexpr const char* acs_cure =
    "have ACS turned off on the PCI switches, or the IOMMU in the firmware. NCCL_NET_GDR_LEVEL=LOC works around it, "
    "slowly";
inline constexpr const char* damage_cure =
    "a NIC, a switch or memory corrupts data. Do not train on these nodes until it is found";

std::optional<Finding> explain_nccl_symptom(const std::string& output);

}  // namespace gpulaunch
