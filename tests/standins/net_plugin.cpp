// A working network plugin for the real NCCL, over Unix sockets, with version 6 of NCCL's interface. It can be slow to
// start, or start only in a process that has loaded STANDIN_PLUGIN_NEEDS.

#include <dlfcn.h>
#include <nccl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstdint>
#include <cstring>
#include <deque>

#include "tests/standins/script.hpp"

namespace {

struct Connection;

// Its size goes first, as a receive may ask for more than is sent.
struct Transfer {
  Connection* connection;
  bool sends;
  char* data;
  int size;
  std::size_t moved = 0;

  [[nodiscard]] bool is_done() const { return moved == sizeof size + size; }
};

struct Connection {
  int socket;
  std::deque<Transfer*> queue;
};

struct Address {
  sockaddr_un name{AF_UNIX};
  socklen_t length = sizeof name;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&name); }
};

struct Properties {
  const char* name = "standin0";
  const char* pci_path = nullptr;
  std::uint64_t guid = 0;
  int pointers_to_host_memory = 1;
  int megabits = 10000;
  int port = 0;
  float latency = 0;
  int most_connections = 65536;
  int most_grouped_receives = 1;
};

ncclResult_t start(void (*log)(int level, unsigned long flags, const char* file, int line, const char* format, ...)) {
  ::sleep(number("STANDIN_PLUGIN_START_SECONDS", 0));
  const auto needed = setting("STANDIN_PLUGIN_NEEDS");
  if (needed.empty() || ::dlopen(needed.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr) return ncclSuccess;
  constexpr int warning = 2;
  log(warning, ~0UL, __FILE__, __LINE__, "NET/Standin : %s is not loaded", needed.c_str());
  return ncclSystemError;
}

ncclResult_t count_devices(int* count) {
  *count = 1;
  return ncclSuccess;
}

ncclResult_t describe(int /*device*/, Properties* properties) {
  *properties = {};
  return ncclSuccess;
}

ncclResult_t start_listening(int /*device*/, Address* address, Connection** listener) {
  *address = {};
  const int socket = ::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
  *listener = new Connection{socket};
  // With no name given, the kernel makes one up.
  const bool listens = ::bind(socket, address->get(), sizeof(sa_family_t)) == 0 && ::listen(socket, 1) == 0;
  return listens && ::getsockname(socket, address->get(), &address->length) == 0 ? ncclSuccess : ncclSystemError;
}

ncclResult_t dial(int /*device*/, Address* address, Connection** sender) {
  *sender = new Connection{::socket(AF_UNIX, SOCK_STREAM, 0)};
  return ::connect((*sender)->socket, address->get(), address->length) == 0 ? ncclSuccess : ncclSystemError;
}

ncclResult_t take_call(Connection* listener, Connection** receiver) {
  const int socket = ::accept(listener->socket, nullptr, nullptr);
  *receiver = socket < 0 ? nullptr : new Connection{socket};
  return ncclSuccess;
}

ncclResult_t start_send(Connection* sender, char* data, int size, int /*tag*/, void* /*memory*/, Transfer** transfer) {
  *transfer = sender->queue.emplace_back(new Transfer{sender, true, data, size});
  return ncclSuccess;
}

ncclResult_t start_receive(Connection* receiver, int /*count*/, char** data, const int* sizes, int* /*tags*/,
                           void** /*memory*/, Transfer** transfer) {
  *transfer = receiver->queue.emplace_back(new Transfer{receiver, false, *data, *sizes});
  return ncclSuccess;
}

ncclResult_t advance(Transfer* asked, int* done, int* size) {
  for (auto& queue = asked->connection->queue; !queue.empty();) {
    auto& next = *queue.front();
    const bool is_size = next.moved < sizeof next.size;
    auto* bytes =
        is_size ? reinterpret_cast<char*>(&next.size) + next.moved : next.data + next.moved - sizeof next.size;
    const auto left = sizeof next.size + (is_size ? 0 : next.size) - next.moved;
    const auto moved = next.sends ? ::send(next.connection->socket, bytes, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                  : ::recv(next.connection->socket, bytes, left, MSG_DONTWAIT);
    if (moved < 0 && errno == EAGAIN) break;
    if (moved <= 0) return ncclRemoteError;
    next.moved += moved;
    if (next.is_done()) queue.pop_front();
  }
  *done = static_cast<int>(asked->is_done());
  if (*done == 0) return ncclSuccess;
  if (size != nullptr) *size = asked->size;
  delete asked;
  return ncclSuccess;
}

ncclResult_t hang_up(Connection* connection) {
  ::close(connection->socket);
  delete connection;
  return ncclSuccess;
}

ncclResult_t nothing_to_do() { return ncclSuccess; }

template <class Function>
const void* entry(Function* function) noexcept {
  return reinterpret_cast<const void*>(function);
}

}  // namespace

// NOLINTNEXTLINE(modernize-avoid-c-arrays): NCCL reads it as a C structure
extern "C" const void* const ncclNetPlugin_v6[] = {"Standin",
                                                   entry(start),
                                                   entry(count_devices),
                                                   entry(describe),
                                                   entry(start_listening),
                                                   entry(dial),
                                                   entry(take_call),
                                                   entry(nothing_to_do),  // regMr
                                                   nullptr,               // regMrDmaBuf
                                                   entry(nothing_to_do),  // deregMr
                                                   entry(start_send),
                                                   entry(start_receive),
                                                   entry(nothing_to_do),  // iflush
                                                   entry(advance),
                                                   entry(hang_up),
                                                   entry(hang_up),
                                                   entry(hang_up)};
