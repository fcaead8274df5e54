// Both kernels move four elements at a time, so a buffer's length is a multiple of four.

#include "kernels/pattern.hpp"

using gpulaunch::kernels::Pattern;
using gpulaunch::kernels::Tally;

namespace {

__device__ uint4 four_sums(Pattern pattern, std::uint32_t first) {
  return {pattern.sum(first), pattern.sum(first + 1), pattern.sum(first + 2), pattern.sum(first + 3)};
}

__device__ std::uint32_t warp_total(std::uint32_t value) {
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_down_sync(0xFFFFFFFFU, value, distance);
  return value;
}

}  // namespace

// Also fills the output with values that are all wrong, so an element that the collective skips is caught.
extern "C" __global__ void fill_contribution(uint4* input, uint4* output, std::uint32_t quads, Pattern pattern) {
  for (std::uint32_t quad = blockIdx.x * blockDim.x + threadIdx.x; quad < quads; quad += gridDim.x * blockDim.x) {
    const std::uint32_t first = 4 * quad;
    input[quad] = {pattern.contribution(first), pattern.contribution(first + 1), pattern.contribution(first + 2),
                   pattern.contribution(first + 3)};
    const uint4 sums = four_sums(pattern, first);
    output[quad] = {~sums.x, ~sums.y, ~sums.z, ~sums.w};
  }
}

extern "C" __global__ void check_sums(const uint4* output, std::uint32_t quads, Pattern pattern, Tally* tally) {
  std::uint32_t checked = 0;
  for (std::uint32_t quad = blockIdx.x * blockDim.x + threadIdx.x; quad < quads; quad += gridDim.x * blockDim.x) {
    const uint4 got = output[quad];
    const uint4 sums = four_sums(pattern, 4 * quad);
    const unsigned wrong = (got.x != sums.x) | (got.y != sums.y) << 1 | (got.z != sums.z) << 2 | (got.w != sums.w) << 3;
    checked += 4;
    if (wrong != 0) {
      atomicAdd(&tally->wrong, __popc(wrong));
      atomicMin(&tally->first_wrong, 4 * quad + __ffs(wrong) - 1);
    }
  }
  checked = warp_total(checked);
  if (threadIdx.x % 32 == 0) atomicAdd(&tally->checked, checked);
}
