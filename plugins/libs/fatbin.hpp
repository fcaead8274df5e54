// Which GPUs a library has code for, from the headers in its .nv_fatbin section. No I/O.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace gpulaunch::libraries {

struct GpuCode {
  bool ptx = false;
  int architecture = 0;  // 90 is sm_90
  int ptx_version = 0;   // 87 is ISA 8.7
  char variant = 0;      // 'a' fits one architecture alone, and 'f' its family

  bool operator==(const GpuCode&) const = default;
  // "sm_90a", "compute_90"
  [[nodiscard]] std::string name() const;
};

// One source file's code for each architecture that it was built for.
using Container = std::vector<GpuCode>;

// The first few hundred, which is sample enough.
std::vector<Container> read_containers(std::string_view section);

enum class SpareReady { runs, ptx_too_new, no_code };

// Some containers are meant for one architecture, so it goes by the majority. `driver_cuda` is 12040 for 12.4.
SpareReady judge_code(const std::vector<Container>& containers, int architecture, int driver_cuda);
// The code that most containers have.
std::vector<GpuCode> usual_code(const std::vector<Container>& containers);

}  // namespace gpulaunch::libraries
