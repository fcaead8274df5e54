#include "plugins/libs/mapped_file.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "launcher/sdk/probe.hpp"

namespace gpulaunch::libraries {

MappedFile::MappedFile(const fs::path& path) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!file || ::fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) return;
  identity_ = {status.st_dev, status.st_ino};
  const auto size = static_cast<std::size_t>(status.st_size);
  void* memory = ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (memory == MAP_FAILED) return;
  mapping_.reset(memory, [size](void* start) { ::munmap(start, size); });
  size_ = size;
}

}  // namespace gpulaunch::libraries
