#include "launcher/base/shared_library.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <span>
#include <vector>

namespace gpulaunch {

SharedLibrary::SharedLibrary(const std::string& name) : handle_(::dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
  if (handle_ == nullptr) throw LibraryError(::dlerror());
}

std::string SharedLibrary::path() const {
  link_map* map = nullptr;
  return ::dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : "";
}

void* SharedLibrary::symbol(const char* name) const {
  void* address = ::dlsym(handle_, name);
  if (address == nullptr) throw LibraryError(path() + " has no " + name);
  return address;
}

void SharedLibrary::release_zero_pages() const {
  const auto release = [](dl_phdr_info* library, std::size_t /*size*/, void* ours) {
    if (library->dlpi_addr != static_cast<link_map*>(ours)->l_addr) return 0;
    const std::vector<char> zeros(::getpagesize());
    for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
      const auto start = library->dlpi_addr + segment.p_vaddr;
      for (auto address = (start + segment.p_filesz) / zeros.size() * zeros.size() + zeros.size();
           segment.p_type == PT_LOAD && address + zeros.size() <= start + segment.p_memsz; address += zeros.size()) {
        auto* page = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
        if (std::memcmp(page, zeros.data(), zeros.size()) == 0) ::madvise(page, zeros.size(), MADV_DONTNEED);
      }
    }
    return 1;
  };
  link_map* ours = nullptr;
  if (::dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&ours)) == 0) ::dl_iterate_phdr(release, ours);
}

}  // namespace gpulaunch
