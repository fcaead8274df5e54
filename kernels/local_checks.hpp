// The checks of one GPU by itself. For probes alone.
#pragma once

#include "launcher/base/json.hpp"
#include "launcher/base/text.hpp"

namespace gpulaunch::kernels {

class GpuContext;

struct LocalTask {
  std::size_t memory_bytes = 0;  // none: no local checks
  unsigned matrix_size = 0;
  // The full check
  double share_of_free_memory = 0;
  double burn_seconds = 0;
  Strings cublas;  // the libraries to load, the last of them cuBLAS itself

  bool operator==(const LocalTask&) const = default;
};
GPULAUNCH_SPARSE_JSON(LocalTask, memory_bytes, matrix_size, share_of_free_memory, burn_seconds, cublas)

// Rates are in GB/s, and 0 when not measured.
struct LocalResult {
  std::string wrong_memory;
  std::string wrong_arithmetic;
  Strings skipped;
  std::size_t memory_bytes = 0;
  double fill_rate = 0;
  double verify_rate = 0;
  double copy_rate = 0;  // reads and writes together
  double upload_rate = 0;
  double teraflops = 0;

  bool operator==(const LocalResult&) const = default;
};
GPULAUNCH_SPARSE_JSON(LocalResult, wrong_memory, wrong_arithmetic, skipped, memory_bytes, fill_rate, verify_rate,
                      copy_rate, upload_rate, teraflops)

// A memory pattern and an exact matrix product.
void run_quick_checks(GpuContext& gpu, const LocalTask& task, LocalResult& result);
// Sustained cuBLAS, copies from the host, and most of the free memory, which it keeps.
void run_full_checks(GpuContext& gpu, const LocalTask& task, LocalResult& result);

}  // namespace gpulaunch::kernels
