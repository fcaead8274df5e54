// The part of NCCL's profiler interface that we use, in its versions 4 (NCCL 2.27) and 5 (from 2.28). NCCL installs no
// header for it.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gpulaunch::profiler {

// An event's type is also its bit in the mask.
inline constexpr int group_event = 1;
inline constexpr int collective_event = 2;
inline constexpr int transfer_event = 4;
inline constexpr int kernel_event = 64;
inline constexpr int group_call_event = 256;
inline constexpr int collective_call_event = 512;
inline constexpr int transfer_call_event = 1024;
inline constexpr int kernel_has_ended = 22;

struct CollectiveFields {
  std::uint64_t number;
  const char* function;
  const void* input;
  void* output;
  std::size_t count;
  int root;
  const char* datatype;
};

struct TransferFields {
  const char* function;
  void* buffer;
  const char* datatype;
  std::size_t count;
  int peer;
};

struct KernelFields {
  std::uint8_t channel;
  std::uint64_t start;
};

template <class Type>
struct Descriptor {
  Type type;
  void* parent;
  int rank;
  union {
    bool is_captured;
    CollectiveFields collective;
    TransferFields transfer;
    KernelFields kernel;
  };
};

template <class Type, class Init>
struct Interface {
  const char* name;
  Init* init;
  int (*start_event)(void* context, void** handle, const Descriptor<Type>* event);
  int (*stop_event)(void* handle);
  int (*record_state)(void* handle, int state, const std::uint64_t* time);
  int (*finalize)(void* context);
};

using InterfaceV4 = Interface<std::uint8_t, int(void** context, int* mask, const char* name, std::uint64_t hash,
                                                int nodes, int ranks, int rank, void* logger)>;
using InterfaceV5 = Interface<std::uint64_t, int(void** context, std::uint64_t hash, int* mask, const char* name,
                                                 int nodes, int ranks, int rank, void* logger)>;

}  // namespace gpulaunch::profiler
