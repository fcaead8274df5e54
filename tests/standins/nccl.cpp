// An NCCL for the stand-in libcuda. Ranks really add up each other's buffers, through files in STANDIN_DIRECTORY.

#include <nccl.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <utility>
#include <vector>

#include "tests/standins/nccl_network.hpp"

struct ncclComm {
  std::string stem;
  int rank;
  int ranks;
  int gigabits = 0;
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

// As src/debug.cc writes one: after an empty line, and with the message's own line breaks.
ncclResult_t warn(const std::string& message, ncclResult_t result) {
  std::ofstream(setting("NCCL_DEBUG_FILE"), std::ios::app) << '\n';
  log_line("init.cc:1 NCCL WARN " + message);
  return result;
}

// Each rank learns every other's host and network. A mixture hangs or fails (NVIDIA/nccl issue 234), and so do ports
// that do not reach each other.
ncclResult_t connect_ranks(ncclComm& communicator, const Network& network) {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  std::string reach = network.name;
  for (const int fabric : network.fabrics) reach += " " + std::to_string(fabric);
  const auto hash = [](const std::string& words) {
    return static_cast<std::uint32_t>(std::hash<std::string>()(words));
  };
  const std::array<std::uint32_t, 3> own{hash(host.data()), hash(reach), static_cast<std::uint32_t>(network.gigabits)};
  for (int rank = 0; rank < communicator.ranks; ++rank) communicator.send(own.data(), own.size(), rank);
  bool connects = true;
  for (int rank = 0; rank < communicator.ranks; ++rank) {
    auto other = own;
    communicator.receive(other.data(), other.size(), rank);
    if (other[0] == own[0]) continue;
    connects = connects && other[1] == own[1] && network.fabrics.front() != 0;
    communicator.gigabits = static_cast<int>(std::min(own[2], other[2]));
  }
  if (connects) return ncclSuccess;
  return warn("NET/IB: Got completion from peer 10.0.0.2<1> with status=12 opcode=0 len=0 vendor err 129",
              ncclRemoteError);
}

// Loading kernels can take a minute, and logs nothing (NVIDIA/nccl issue 1646). Other slow starts log as they go.
void take_time_to_start() {
  for (int second = number("STANDIN_NCCL_START_SECONDS", 0); second > 0; --second) {
    if (number("STANDIN_NCCL_LOGS_PROGRESS", 0) != 0) log_line("NCCL INFO still starting");
    ::sleep(1);
  }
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
  if (socket_interfaces().empty()) return warn("Bootstrap : no socket interface found", ncclInvalidUsage);
  // With NCCL_COMM_ID, every id is that address (src/bootstrap.cc).
  const auto name = setting("NCCL_COMM_ID").empty() ? std::to_string(::getpid()) : setting("NCCL_COMM_ID");
  std::snprintf(id->internal, sizeof id->internal, "nccl-%s", name.c_str());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank) {
  // NCCL carries on after this one (aws-ofi-nccl, src/nccl_ofi_net.cpp).
  if (number("STANDIN_HARMLESS_WARNINGS", 0) != 0) {
    for (const auto* words : {"Failed to initialize rdma protocol", "aws-ofi-nccl initialization failed"})
      warn(std::string("NET/OFI ") + words, ncclSuccess);
  }
  if (rank == number("STANDIN_FAILING_RANK", -1) ||
      (ranks >= number("STANDIN_FAILS_FROM_SIZE", ranks + 1) && is_chosen()))
    return warn("a planted fault", ncclSystemError);
  // A switch with no free multicast slot (NVIDIA/nccl issue 2077, and src/transport/nvls.cc).
  if (number("STANDIN_NVLS_FAILS", 0) != 0 && number("NCCL_NVLS_ENABLE", 2) != 0) {
    return warn("Failed to bind NVLink SHARP (NVLS) Multicast memory : CUDA error 2 'out of memory'.\nIts second line.",
                ncclUnhandledCudaError);
  }
  if (socket_interfaces().empty()) return warn("Bootstrap : no socket interface found", ncclInvalidUsage);
  if (ranks >= number("STANDIN_HANGS_FROM_SIZE", ranks + 1)) hang();
  // Timing kernels has crashed NCCL (NVIDIA/nccl issue 2326).
  if (number("STANDIN_PROFILER_CRASHES", 0) != 0 && !setting("NCCL_PROFILER_PLUGIN").empty()) {
    // A sanitizer's handler would report this crash as ours.
    std::signal(SIGSEGV, SIG_DFL);
    ::raise(SIGSEGV);
  }
  take_time_to_start();
  const auto network = choose_network();
  if (network.name.empty()) return warn("Failed to initialize any NET plugin", ncclInvalidUsage);
  log_line("NCCL INFO NET/" + network.name + " : Using" + network.devices);
  const auto via = setting("STANDIN_NCCL_VIA").empty() ? network.name + "/0" : setting("STANDIN_NCCL_VIA");
  log_line("NCCL INFO Using network " + via.substr(0, via.find('/')));
  log_line("NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/" + via);
  *communicator = new ncclComm{setting("STANDIN_DIRECTORY") + "/" + id.internal, rank, ranks};
  if (rank == 0) std::ofstream((*communicator)->stem + ".pid") << ::getpid();
  const auto result = connect_ranks(**communicator, network);
  if (const auto file = setting("STANDIN_NETWORK_FILE"); !file.empty())
    std::ofstream(file) << network.name << ' ' << (*communicator)->gigabits;
  return result;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t /*communicator*/, ncclResult_t* state) { return *state = ncclSuccess; }

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t /*type*/,
                           ncclRedOp_t /*operation*/, ncclComm_t communicator, cudaStream_t /*stream*/) {
  if (number("STANDIN_FREEZES", 0) != 0 && is_chosen()) ::raise(SIGSTOP);
  // Between GPUs whose peer traffic the IOMMU drops, the first collective never ends (NVIDIA/nccl issue 257).
  if (number("STANDIN_P2P_HANGS", 0) != 0 && number("NCCL_P2P_DISABLE", 0) == 0 && communicator->ranks > 1) hang();
  if (number("STANDIN_NCCL_IS_PACED", 0) != 0 && communicator->gigabits > 0)
    ::usleep(20'000'000 / communicator->gigabits);
  ::usleep(static_cast<useconds_t>(count * number("STANDIN_MICROSECONDS_A_WORD", 0)));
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
