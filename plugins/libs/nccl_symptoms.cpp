#include "plugins/libs/nccl_symptoms.hpp"

#include <array>

#include "launcher/sdk/machine.hpp"

namespace gpulaunch {
namespace {

struct Symptom {
  const char* pattern;
  const char* cause;
  const char* cure;
};

constexpr const char* acs_cause = "a NIC was refused access to GPU memory, as when ACS is on between the two";
constexpr const char* no_answer_cause = "an RDMA peer did not answer: it died, or the port or GID does not reach it";
constexpr const char* shm_cause = "/dev/shm is full";
constexpr const char* nvls_cause = "the NVSwitches refused a multicast group, whatever memory is free";
constexpr const char* nvls_cure = "set NCCL_NVLS_ENABLE=0, or restart the fabric manager on the host";
constexpr const char* doctor_cure = "`gpulaunch doctor` on these nodes tries every port and GID";

// The wording of a failed completion has changed twice.
constexpr auto fabric_symptoms = std::to_array<Symptom>({
    {"*Got completion*error 4,*", acs_cause, acs_cure},
    {"*Got completion*status=4 *", acs_cause, acs_cure},
    {"*Got completion*IBV_WC_LOC_PROT_ERR*", acs_cause, acs_cure},
    {"*Got completion*error 12,*", no_answer_cause, doctor_cure},
    {"*Got completion*status=12 *", no_answer_cause, doctor_cure},
    {"*Got completion*IBV_WC_RETRY_EXC_ERR*", no_answer_cause, doctor_cure},
    {"*ibv_modify_qp failed*",
     "two RDMA ports could not be connected: they are on different networks, or a GID index is wrong", doctor_cure},
    {"*ibv_*Cannot allocate memory*", "the memlock limit is too low for RDMA", memlock_cure},
    {"*/dev/shm/nccl*No space left*", shm_cause, shm_cure},
    {"*while creating shared memory segment*", shm_cause, shm_cure},
    {"*NVLS*CUDA error*", nvls_cause, nvls_cure},
    {"*nvls.cc*Cuda failure*", nvls_cause, nvls_cure},
});

}  // namespace

std::optional<Finding> explain_nccl_symptom(const std::string& output) {
  for (const auto& line : split(output, '\n')) {
    for (const auto& [pattern, cause, cure] : fabric_symptoms) {
      if (matches_pattern(pattern, line)) return Finding{"network.likely_cause", Severity::warning, cause, cure};
    }
  }
  return std::nullopt;
}

}  // namespace gpulaunch
