// An NCCL for the stand-in libcuda. Ranks really add up each other's buffers, through files in STANDIN_DIRECTORY.

#include <nccl.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <vector>

#include "tests/standins/script.hpp"

struct ncclComm {
  std::string stem;
  int rank;
  int ranks;
  int calls = 0;
};

namespace {

void log_line(const std::string& line) {
  std::ofstream(setting("NCCL_DEBUG_FILE"), std::ios::app) << "host:1:1 [0] " << line << '\n';
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ncclResult_t ncclGetVersion(int* version) {
  *version = number("STANDIN_NCCL_VERSION", 22809);
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "as the test asked"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::snprintf(id->internal, sizeof id->internal, "nccl-%d", ::getpid());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank) {
  if (rank == number("STANDIN_FAILING_RANK", -1)) {
    log_line("init.cc:1 NCCL WARN a planted fault");
    return ncclSystemError;
  }
  if (ranks >= number("STANDIN_HANGS_FROM_SIZE", ranks + 1)) hang();
  log_line("NCCL INFO NET/Socket : Using [0]lo:127.0.0.1<0>");
  const auto via = setting("STANDIN_NCCL_VIA").empty() ? "Socket/0" : setting("STANDIN_NCCL_VIA");
  log_line("NCCL INFO Using network " + via.substr(0, via.find('/')));
  log_line("NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/" + via);
  *communicator = new ncclComm{setting("STANDIN_DIRECTORY") + "/" + id.internal, rank, ranks};
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*communicator*/, ncclResult_t* state) { return *state = ncclSuccess; }

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t /*type*/,
                           ncclRedOp_t /*operation*/, ncclComm_t communicator, cudaStream_t /*stream*/) {
  const auto file_of = [&, call = communicator->calls++](int rank) {
    return communicator->stem + "." + std::to_string(call) + "." + std::to_string(rank);
  };
  const auto bytes = static_cast<std::streamsize>(count * sizeof(std::uint32_t));
  const auto own = file_of(communicator->rank);
  std::ofstream(own + ".partial").write(static_cast<const char*>(input), bytes);
  std::filesystem::rename(own + ".partial", own);

  auto* sums = static_cast<std::uint32_t*>(output);
  std::vector<std::uint32_t> part(count);
  for (int rank = 0; rank < communicator->ranks; ++rank) {
    while (!std::filesystem::exists(file_of(rank))) ::usleep(1000);
    std::ifstream(file_of(rank)).read(reinterpret_cast<char*>(part.data()), bytes);
    for (std::size_t i = 0; i < count; ++i) sums[i] = (rank == 0 ? 0 : sums[i]) + part[i];
  }
  if (communicator->rank == number("STANDIN_CORRUPT_RANK", -1)) sums[count - 1] ^= 1U;
  return ncclSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
