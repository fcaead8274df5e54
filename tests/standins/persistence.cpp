// Added to the stand-in libcuda and NVML. Without persistence mode, the driver stops a GPU when its last client leaves,
// and the next client starts it again (NVIDIA, "Driver Persistence"). Each such start adds a line to "cold-starts".

#include <fcntl.h>
#include <sys/file.h>

#include <fstream>

#include "tests/standins/script.hpp"

namespace {

[[gnu::constructor]] void become_client() {
  const auto path = setting("STANDIN_DIRECTORY") + "/cold-starts";
  const int device = ::open(path.c_str(), O_RDONLY | O_CREAT | O_CLOEXEC, 0600);
  if (::flock(device, LOCK_EX | LOCK_NB) == 0) std::ofstream(path, std::ios::app) << ::getpid() << '\n';
  ::flock(device, LOCK_SH);
}

}  // namespace
