// Passes every call to the real NCCL at STANDIN_REAL_NCCL. On rank STANDIN_CORRUPT_RANK, it then flips one bit of one
// element of a large all-reduce's result, in the GPU's memory. Or the chosen node freezes, with a large all-reduce
// under way.

#include <cuda.h>
#include <dlfcn.h>
#include <nccl.h>

#include <csignal>

#include "launcher/base/shared_library.hpp"
#include "tests/standins/script.hpp"

namespace {

struct Library {
  explicit Library(const std::string& path) : handle(::dlopen(path.c_str(), RTLD_LAZY | RTLD_DEEPBIND)) {}
  [[nodiscard]] void* symbol(const char* name) const { return ::dlsym(handle, name); }
  void* handle;
};

}  // namespace

#define REAL(function) GPULAUNCH_SYMBOL(Library(setting("STANDIN_REAL_NCCL")), function)
#define DRIVER(function) GPULAUNCH_SYMBOL(Library("libcuda.so.1"), function)

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
ncclResult_t ncclGetVersion(int* version) { return REAL(ncclGetVersion)(version); }
const char* ncclGetErrorString(ncclResult_t result) { return REAL(ncclGetErrorString)(result); }
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) { return REAL(ncclGetUniqueId)(id); }
ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  return REAL(ncclCommGetAsyncError)(communicator, state);
}
ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int ranks, ncclUniqueId id, int rank) {
  return REAL(ncclCommInitRank)(communicator, ranks, id, rank);
}

ncclResult_t ncclGroupStart() { return REAL(ncclGroupStart)(); }
ncclResult_t ncclGroupEnd() { return REAL(ncclGroupEnd)(); }
ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return REAL(ncclSend)(input, count, type, peer, communicator, stream);
}
ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
  return REAL(ncclRecv)(output, count, type, peer, communicator, stream);
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                           ncclComm_t communicator, cudaStream_t stream) {
  const auto result = REAL(ncclAllReduce)(input, output, count, type, operation, communicator, stream);
  if (number("STANDIN_FREEZES", 0) != 0 && is_chosen() && count > (1U << 20U)) ::raise(SIGSTOP);
  const auto element = static_cast<std::size_t>(number("STANDIN_CORRUPT_ELEMENT", 0));
  int rank = 0;
  REAL(ncclCommUserRank)(communicator, &rank);
  if (rank != number("STANDIN_CORRUPT_RANK", -1) || element >= count) return result;

  std::uint32_t value = 0;
  const auto address = reinterpret_cast<CUdeviceptr>(output) + element * sizeof value;
  DRIVER(cuStreamSynchronize)(stream);
  DRIVER(cuMemcpyDtoH)(&value, address, sizeof value);
  value ^= 1U;
  DRIVER(cuMemcpyHtoD)(address, &value, sizeof value);
  return result;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
