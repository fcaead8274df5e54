// The data of the GPU checks, for the kernels and for the host. It includes nothing, so that NVRTC can compile it.
#pragma once

#ifdef __CUDACC__
#define GPULAUNCH_ANYWHERE __host__ __device__
#else
#define GPULAUNCH_ANYWHERE
#endif

namespace gpulaunch::kernels {

using Word = unsigned;
static_assert(sizeof(Word) == 4);

// Different for every index, and with about half of its bits set.
GPULAUNCH_ANYWHERE inline Word scramble(Word index, Word seed) {
  const Word spread = (index + seed * 0x632BE5ABU) * 0x9E3779B1U;
  return spread ^ (spread >> 15U);
}

// The all-reduce. Sums of 32-bit integers wrap, so they are exact in any order and for any number of ranks. Each pass
// has different data, so a result left over from the last is wrong.
struct Pattern {
  Word rank;
  Word ranks;
  Word pass;

  [[nodiscard]] GPULAUNCH_ANYWHERE Word contribution(Word index) const {
    return scramble(index, pass) + step(index) * (rank + 1);
  }

  // Of every rank's contribution.
  [[nodiscard]] GPULAUNCH_ANYWHERE Word sum(Word index) const {
    const auto one_to_ranks = static_cast<Word>(1ULL * ranks * (ranks + 1) / 2);
    return scramble(index, pass) * ranks + step(index) * one_to_ranks;
  }

  // Odd, so that no two ranks ever contribute the same value.
  [[nodiscard]] GPULAUNCH_ANYWHERE Word step(Word index) const { return (scramble(index, pass) * 0x85EBCA6BU) | 1U; }
};

// Memory. A second pass with every bit of `flip` set turns each cell the other way.
struct Filling {
  Word seed;
  Word flip = 0;
  Word keep = ~0U;

  [[nodiscard]] GPULAUNCH_ANYWHERE Word at(Word index) const { return (scramble(index, seed) & keep) ^ flip; }
};

// The matrix product. Its factors are integers from -8 to 7, so half precision holds them and single precision the
// sums.
struct Product {
  static constexpr Word tile = 16;
  static constexpr Word depth = 256;
  Word size;  // of the square result; a multiple of the tile

  // The left factor by rows, and then the right one by columns.
  [[nodiscard]] GPULAUNCH_ANYWHERE static int factor(Word index) {
    return static_cast<int>(scramble(index, 1) >> 28U) - 8;
  }

  [[nodiscard]] GPULAUNCH_ANYWHERE int at(Word index) const {
    const Word row = index / size * depth;
    const Word column = (size + index % size) * depth;
    int sum = 0;
    for (Word k = 0; k < depth; ++k) sum += factor(row + k) * factor(column + k);
    return sum;
  }
};

// A checking kernel's answer.
struct Tally {
  Word checked = 0;
  Word wrong = 0;
  Word first_wrong = ~0U;
};

}  // namespace gpulaunch::kernels
