// Buffers are moved four words at a time, so their lengths are given in quads. Blocks are whole warps.

#include "kernels/pattern.hpp"

using gpulaunch::kernels::Filling;
using gpulaunch::kernels::Pattern;
using gpulaunch::kernels::Product;
using gpulaunch::kernels::Tally;
using gpulaunch::kernels::Word;

namespace {

__device__ Word thread_place() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ Word all_threads() { return gridDim.x * blockDim.x; }

template <class Value>
__device__ uint4 four_of(Word quad, Value value_at) {
  return {value_at(4 * quad), value_at(4 * quad + 1), value_at(4 * quad + 2), value_at(4 * quad + 3)};
}

// Counts what it checks, so that a kernel that did nothing does not pass.
template <class Expected>
__device__ void compare(const uint4* __restrict__ words, Word quads, Tally* tally, Expected expected_at) {
  __shared__ Word checked_by_block;
  if (threadIdx.x == 0) checked_by_block = 0;
  __syncthreads();
  Word checked = 0;
  for (Word quad = thread_place(); quad < quads; quad += all_threads(), checked += 4) {
    const uint4 got = words[quad];
    const uint4 want = four_of(quad, expected_at);
    const Word wrong = (got.x != want.x) | (got.y != want.y) << 1 | (got.z != want.z) << 2 | (got.w != want.w) << 3;
    if (wrong != 0) {
      atomicAdd(&tally->wrong, __popc(wrong));
      atomicMin(&tally->first_wrong, 4 * quad + __ffs(wrong) - 1);
    }
  }
  atomicAdd(&checked_by_block, checked);
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(&tally->checked, checked_by_block);
}

// A warp's share of a 16 by 16 tile. mma.h would give these, but needs the toolkit's headers.
struct Halves {
  Word pair[8];
};
struct Sums {
  float value[8];
};

#define EIGHT(first, second, third, fourth, fifth, sixth, seventh, eighth) \
  "{%" #first ",%" #second ",%" #third ",%" #fourth ",%" #fifth ",%" #sixth ",%" #seventh ",%" #eighth "}"
#define EACH(constraint, array)                                                                                 \
  constraint(array[0]), constraint(array[1]), constraint(array[2]), constraint(array[3]), constraint(array[4]), \
      constraint(array[5]), constraint(array[6]), constraint(array[7])

__device__ void multiply_tiles(const unsigned short* rows, const unsigned short* columns, Sums& sums) {
  Halves left;
  Halves right;
  asm volatile("wmma.load.a.sync.aligned.row.m16n16k16.f16 " EIGHT(0, 1, 2, 3, 4, 5, 6, 7) ", [%8], %9;"
               : EACH("=r", left.pair)
               : "l"(rows), "r"(Word{Product::depth})
               : "memory");
  asm volatile("wmma.load.b.sync.aligned.col.m16n16k16.f16 " EIGHT(0, 1, 2, 3, 4, 5, 6, 7) ", [%8], %9;"
               : EACH("=r", right.pair)
               : "l"(columns), "r"(Word{Product::depth})
               : "memory");
  asm volatile("wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32 " EIGHT(0, 1, 2, 3, 4, 5, 6, 7) ", " EIGHT(
                   8, 9, 10, 11, 12, 13, 14, 15) ", " EIGHT(16, 17, 18, 19, 20, 21, 22, 23) ", " EIGHT(0, 1, 2, 3, 4, 5,
                                                                                                       6, 7) ";"
               : EACH("+f", sums.value)
               : EACH("r", left.pair), EACH("r", right.pair));
}

}  // namespace

// Also fills the output with values that are all wrong, so an element that the collective skips is caught.
extern "C" __global__ void fill_contribution(uint4* input, uint4* output, Word quads, Pattern pattern) {
  for (Word quad = thread_place(); quad < quads; quad += all_threads()) {
    input[quad] = four_of(quad, [&](Word index) { return pattern.contribution(index); });
    output[quad] = four_of(quad, [&](Word index) { return ~pattern.sum(index); });
  }
}

extern "C" __global__ void check_sums(const uint4* output, Word quads, Pattern pattern, Tally* tally) {
  compare(output, quads, tally, [&](Word index) { return pattern.sum(index); });
}

extern "C" __global__ void fill_memory(uint4* words, Word quads, Filling filling) {
  for (Word quad = thread_place(); quad < quads; quad += all_threads())
    words[quad] = four_of(quad, [&](Word index) { return filling.at(index); });
}

extern "C" __global__ void check_memory(const uint4* words, Word quads, Filling filling, Tally* tally) {
  compare(words, quads, tally, [&](Word index) { return filling.at(index); });
}

extern "C" __global__ void check_equal(const uint4* words, Word quads, const Word* others, Tally* tally) {
  compare(words, quads, tally, [&](Word index) { return others[index]; });
}

extern "C" __global__ void fill_factors(unsigned short* factors, Product product) {
  for (Word index = thread_place(); index < 2 * product.size * Product::depth; index += all_threads())
    asm("cvt.rn.f16.s32 %0, %1;" : "=h"(factors[index]) : "r"(Product::factor(index)));
}

// On the tensor cores, a tile for each warp. Neighbouring tiles go to different blocks, so every multiprocessor gets
// some.
extern "C" __global__ void multiply(float* result, const unsigned short* factors, Product product) {
  const Word across = product.size / Product::tile;
  for (Word tile = threadIdx.x / 32 * gridDim.x + blockIdx.x; tile < across * across; tile += all_threads() / 32) {
    const Word row = tile / across * Product::tile;
    const Word column = tile % across * Product::tile;
    Sums sums{};
    for (Word k = 0; k < Product::depth; k += Product::tile)
      multiply_tiles(factors + row * Product::depth + k, factors + (product.size + column) * Product::depth + k, sums);
    asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.f32 [%8], " EIGHT(0, 1, 2, 3, 4, 5, 6, 7) ", %9;"
                 :
                 : EACH("f", sums.value), "l"(result + row * product.size + column), "r"(product.size)
                 : "memory");
  }
}

// In integers, on the ordinary cores, and without reading the factors.
extern "C" __global__ void check_product(const uint4* result, Word quads, Product product, Tally* tally) {
  compare(result, quads, tally, [&](Word index) { return __float_as_uint(static_cast<float>(product.at(index))); });
}
