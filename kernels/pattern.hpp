// The data of the all-reduce check. Sums of 32-bit integers wrap, so they are exact in any order and for any number of
// ranks, and every bit of every element carries information.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define GPULAUNCH_ANYWHERE __host__ __device__
#else
#define GPULAUNCH_ANYWHERE
#endif

namespace gpulaunch::kernels {

// The kernels' argument. Each pass has different data, so a result left over from the last is wrong.
struct Pattern {
  std::uint32_t rank;
  std::uint32_t ranks;
  std::uint32_t pass;

  [[nodiscard]] GPULAUNCH_ANYWHERE std::uint32_t contribution(std::uint32_t index) const {
    return base(index) + step(index) * (rank + 1);
  }

  // Of every rank's contribution.
  [[nodiscard]] GPULAUNCH_ANYWHERE std::uint32_t sum(std::uint32_t index) const {
    const auto one_to_ranks = static_cast<std::uint32_t>(std::uint64_t{ranks} * (ranks + 1) / 2);
    return base(index) * ranks + step(index) * one_to_ranks;
  }

  [[nodiscard]] GPULAUNCH_ANYWHERE std::uint32_t base(std::uint32_t index) const {
    const std::uint32_t spread = (index + pass * 0x632BE5ABU) * 0x9E3779B1U;
    return spread ^ (spread >> 15U);
  }

  // Odd, so that no two ranks ever contribute the same value.
  [[nodiscard]] GPULAUNCH_ANYWHERE std::uint32_t step(std::uint32_t index) const {
    return (base(index) * 0x85EBCA6BU) | 1U;
  }
};

// The checking kernel's answer.
struct Tally {
  std::uint32_t checked;
  std::uint32_t wrong;
  std::uint32_t first_wrong;  // starts at UINT32_MAX
};

}  // namespace gpulaunch::kernels
