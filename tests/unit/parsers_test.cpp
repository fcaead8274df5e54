#include <doctest/doctest.h>

#include <random>

#include "launcher/base/files.hpp"
#include "tests/fuzz/targets.hpp"

// The ELF reader has a test of its own like this, on a real library.
TEST_CASE("the fuzzers' seeds, damaged at random, break no parser's promise") {
  using namespace gpulaunch;
  const auto seeds = fs::path(GPULAUNCH_FUZZ_SEEDS);
  std::mt19937 random(1);
  REQUIRE(list_directory(seeds).size() == 3);
  for (const auto& target : list_directory(seeds)) {
    for (const auto& name : list_directory(seeds / target)) {
      const auto seed = read_file(seeds / target / name).value();
      for (int trial = 0; trial < 200; ++trial) {
        auto bytes = seed;
        for (int hit = trial % 4; hit > 0; --hit)
          bytes.replace(random() % bytes.size(), random() % 3, seed.substr(random() % seed.size(), 1 + random() % 2));
        CHECK_NOTHROW(fuzz::target_named(target)(bytes));
      }
    }
  }
}
