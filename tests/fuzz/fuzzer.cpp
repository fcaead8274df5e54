// libFuzzer's entry. GPULAUNCH_FUZZ names the target.

#include <cstdlib>

#include "tests/fuzz/targets.hpp"

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const char* bytes, std::size_t size) {
  static const auto target = gpulaunch::fuzz::target_named(std::getenv("GPULAUNCH_FUZZ"));
  target({bytes, size});
  return 0;
}
