// An NCCL for the stand-in libcuda. Ranks really add up each other's buffers, through files in STANDIN_DIRECTORY.

#include <nccl.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "tests/standins/script.hpp"

struct ncclComm {
  std::string stem;
  int rank;
  int ranks;
  std::map<int, int> sent;
  std::map<int, int> received;

  [[nodiscard]] std::string file_of(int from, int to, int message) const {
    return stem + "." + std::to_string(from) + "." + std::to_string(to) + "." + std::to_string(message);
  }

  void send(const void* words, std::size_t count, int to) {
    const auto file = file_of(rank, to, sent[to]++);
    std::ofstream(file + ".partial").write(static_cast<const char*>(words), static_cast<std::streamsize>(4 * count));
    std::filesystem::rename(file + ".partial", file);
  }

  void receive(void* words, std::size_t count, int from) {
    const auto file = file_of(from, rank, received[from]++);
    while (!std::filesystem::exists(file)) ::usleep(1000);
    std::ifstream(file).read(static_cast<char*>(words), static_cast<std::streamsize>(4 * count));
    std::filesystem::remove(file);
  }
};

namespace {

void log_line(const std::string& line) {
  std::ofstream(setting("NCCL_DEBUG_FILE"), std::ios::app) << "host:1:1 [0] " << line << '\n';
}

std::vector<std::function<void()>>& awaited() {
  static std::vector<std::function<void()>> receives;
  return receives;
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
  if (rank == number("STANDIN_FAILING_RANK", -1) ||
      (ranks >= number("STANDIN_FAILS_FROM_SIZE", ranks + 1) && is_chosen())) {
    log_line("init.cc:1 NCCL WARN a planted fault");
    return ncclSystemError;
  }
  if (ranks >= number("STANDIN_HANGS_FROM_SIZE", ranks + 1)) hang();
  log_line("NCCL INFO NET/Socket : Using [0]lo:127.0.0.1<0>");
  const auto via = setting("STANDIN_NCCL_VIA").empty() ? "Socket/0" : setting("STANDIN_NCCL_VIA");
  log_line("NCCL INFO Using network " + via.substr(0, via.find('/')));
  log_line("NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/" + via);
  *communicator = new ncclComm{setting("STANDIN_DIRECTORY") + "/" + id.internal, rank, ranks};
  if (rank == 0) std::ofstream((*communicator)->stem + ".pid") << ::getpid();
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*communicator*/, ncclResult_t* state) { return *state = ncclSuccess; }

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t /*type*/,
                           ncclRedOp_t /*operation*/, ncclComm_t communicator, cudaStream_t /*stream*/) {
  if (number("STANDIN_FREEZES", 0) != 0 && is_chosen()) ::raise(SIGSTOP);
  auto* sums = static_cast<std::uint32_t*>(output);
  std::vector<std::uint32_t> part(count);
  for (int rank = 0; rank < communicator->ranks; ++rank) communicator->send(input, count, rank);
  for (int rank = 0; rank < communicator->ranks; ++rank) {
    communicator->receive(part.data(), count, rank);
    for (std::size_t i = 0; i < count; ++i) sums[i] = (rank == 0 ? 0 : sums[i]) + part[i];
  }
  if (communicator->rank == number("STANDIN_LAGGING_RANK", -1)) {
    // As if it were still reading from rank 0.
    ::usleep(400'000);
    pid_t sender = 0;
    std::ifstream(communicator->stem + ".pid") >> sender;
    if (::kill(sender, 0) != 0) return ncclRemoteError;
  }
  if (communicator->rank == number("STANDIN_CORRUPT_RANK", -1)) sums[count - 1] ^= 1U;
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t /*type*/,
                           ncclComm_t communicator, cudaStream_t /*stream*/) {
  auto* parts = static_cast<std::uint32_t*>(output);
  for (int rank = 0; rank < communicator->ranks; ++rank) communicator->send(input, count, rank);
  for (int rank = 0; rank < communicator->ranks; ++rank) communicator->receive(parts + rank * count, count, rank);
  if (communicator->rank == number("STANDIN_CORRUPT_GATHER", -1)) parts[0] ^= 1U;
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t /*type*/, int peer, ncclComm_t communicator,
                      cudaStream_t /*stream*/) {
  communicator->send(input, count, peer);
  return ncclSuccess;
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t /*type*/, int peer, ncclComm_t communicator,
                      cudaStream_t /*stream*/) {
  awaited().emplace_back([=] { communicator->receive(output, count, peer); });
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  for (const auto& receive : std::exchange(awaited(), {})) receive();
  return ncclSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
